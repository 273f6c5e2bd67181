#pragma once

#include <tensord/tensord.hpp>

#include "glib.hpp"

// A tensor's bytes as GStreamer's memory, and back. Neither direction copies.
namespace tensord::gst {

// `size` bytes from the tensor's first element on, as one axis of uint8. Throws if its buffer is shorter.
Tensor bytes_at(const Tensor& tensor, std::size_t size);

// Memory that keeps a result of `bytes_at` alive. It is writable if that is, and a DMA-BUF if that lies in one.
GstMemory* memory_over(const Tensor& bytes);

// Has `freeze_memory` freeze this ordinary memory too, so that a pool replaces it instead of recycling it for ever.
void mark_as_stand_in(GstMemory* memory);

// If the memory is from `memory_over`, or a part of such memory, this returns its bytes, and nothing in the process can
// write or recycle it from then on. Otherwise, and while it is mapped for writing, the result is empty.
Tensor freeze_memory(GstMemory* memory);

}  // namespace tensord::gst
