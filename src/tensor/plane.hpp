#pragma once

#include <cstddef>
#include <cstdint>

namespace tensord {

// One loop of a copy. Its strides are in bytes.
struct CopyAxis {
  std::int64_t extent = 1;
  std::int64_t to_stride = 0;
  std::int64_t from_stride = 0;
};

// The two innermost loops of a copy, around a run of `block` bytes that is contiguous on both sides. The source and the
// destination do not overlap.
struct CopyPlane {
  CopyAxis rows;
  CopyAxis columns;
  std::int64_t block = 0;
};

// Copies any plane, one block at a time. With `streams`, the caller must finish the streaming.
void copy_blocks(std::byte* to, const std::byte* from, const CopyPlane& plane, bool streams = false);

}  // namespace tensord
