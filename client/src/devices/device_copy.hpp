#pragma once

#include "devices/streams.hpp"
#include "tensors/tensor_access.hpp"

namespace tensord::detail {

// copy_elements() where either side is on a device. It runs on `stream` if that is given, which is of the destination's
// device if there is one; otherwise each side uses its own stream. Host and external memory is done with on return.
void copy_with_device(const TensorState& to, const TensorState& from, Stream stream);

void zero_on_device(const Storage& storage);

// A contiguous copy on the heap.
TensorState downloaded(const TensorState& tensor);

}  // namespace tensord::detail
