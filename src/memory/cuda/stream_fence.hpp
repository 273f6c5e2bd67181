#pragma once

#include "memory/cuda/context.hpp"

namespace tensord::memory::cuda {

// Whether a graph is being captured on the stream. For both, the context must be current.
bool is_capturing(Stream stream);
void require_not_capturing(Stream stream);
[[noreturn]] void fail_for_capture();

// Null if the stream is idle.
std::unique_ptr<Fence> stream_fence(CUcontext context, Stream stream) noexcept;

}  // namespace tensord::memory::cuda
