#pragma once

#include "buffers/storage.hpp"

namespace tensord::detail {

// Whether Tensor::pin() has locked the segment that the buffer lies in.
bool is_page_locked(Storage& storage);

}  // namespace tensord::detail
