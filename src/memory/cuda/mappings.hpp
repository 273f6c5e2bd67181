#pragma once

#include "memory/cuda/context.hpp"

namespace tensord::memory::cuda {

// Both need the GPU's context to be current.
std::unique_ptr<Mapping> map_segment(CUcontext context, Device& gpu, Fd segment, std::uint64_t size, bool writable);
// Null if the driver refuses.
std::unique_ptr<PageLock> lock_pages(CUcontext context, std::byte* mapping, std::uint64_t size, bool writable);

}  // namespace tensord::memory::cuda
