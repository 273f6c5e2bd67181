#pragma once

#include <tensord/tensor.hpp>

namespace tensord::detail {

// The tensors in a form that is safe for a consumer that writes to read-only memory. Writable ones stay as they are.
// The read-only ones of one buffer become views of one new copy-on-write mapping, which holds the buffer. It is never
// cached: a page written in it would outlive the buffer's recycling. With `may_copy`, what is small or cannot be mapped
// again is copied instead.
std::vector<Tensor> private_views(std::span<const Tensor> tensors, bool may_copy);

}  // namespace tensord::detail
