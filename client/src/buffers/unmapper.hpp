#pragma once

#include <memory>

#include "base/time.hpp"

namespace tensord::detail {

// Destroys something that lets go of memory through a device's driver, on a thread of the library. The driver may first
// wait for running kernels, and the caller may hold the lock that host tensors need too. Any thread may call it.
void destroy_in_background(std::shared_ptr<const void> mapping) noexcept;
// Returns once all that it has been given so far is destroyed, or at the deadline.
void await_background_destruction(Nanos deadline);

}  // namespace tensord::detail
