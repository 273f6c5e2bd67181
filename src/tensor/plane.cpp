#include "tensor/plane.hpp"

#include <algorithm>
#include <cstdlib>
#include <cstring>

#include "tensor/vectors.hpp"

namespace tensord {
namespace {

template <class Move>
void move_each(std::byte* to, const std::byte* from, CopyAxis rows, CopyAxis columns, Move move) {
  for (std::int64_t row = 0; row < rows.extent; ++row) {
    std::byte* const to_row = to + row * rows.to_stride;
    const std::byte* const from_row = from + row * rows.from_stride;
    for (std::int64_t column = 0; column < columns.extent; ++column)
      move(to_row + column * columns.to_stride, from_row + column * columns.from_stride);
  }
}

// Where the source is densest along the rows, tiles keep both sides in the cache.
template <class Move>
void move_in_tiles(std::byte* to, const std::byte* from, const CopyPlane& plane, Move move) {
  constexpr std::int64_t kTile = 32;
  constexpr std::int64_t kFew = 8;
  const auto& [rows, columns, block] = plane;
  const bool is_crosswise = rows.extent > 1 && std::abs(rows.from_stride) < std::abs(columns.from_stride);
  const std::int64_t width = !is_crosswise ? columns.extent : rows.extent < kFew ? kTile * kFew : kTile;
  for (std::int64_t top = 0; top < rows.extent; top += kTile) {
    for (std::int64_t left = 0; left < columns.extent; left += width) {
      CopyAxis outer{std::min(kTile, rows.extent - top), rows.to_stride, rows.from_stride};
      CopyAxis inner{std::min(width, columns.extent - left), columns.to_stride, columns.from_stride};
      if (inner.extent < kFew && inner.extent < outer.extent) std::swap(outer, inner);
      move_each(to + (top * rows.to_stride + left * columns.to_stride),
                from + (top * rows.from_stride + left * columns.from_stride), outer, inner, move);
    }
  }
}

// For blocks of kPart bytes, or of up to twice that as two parts that overlap. A call of memcpy would take longer.
template <std::int64_t kPart>
void move_small_blocks(std::byte* to, const std::byte* from, const CopyPlane& plane) {
  if (plane.block == kPart) {
    move_in_tiles(to, from, plane, [](std::byte* place, const std::byte* block) { std::memcpy(place, block, kPart); });
  } else if constexpr (kPart > 1) {
    move_in_tiles(to, from, plane, [second = plane.block - kPart](std::byte* place, const std::byte* block) {
      std::memcpy(place, block, kPart);
      std::memcpy(place + second, block + second, kPart);
    });
  }
}

}  // namespace

void copy_blocks(std::byte* to, const std::byte* from, const CopyPlane& plane, bool streams) {
  constexpr std::size_t kShortestStreamed = 256;
  const auto size = static_cast<std::size_t>(plane.block);
  if (size < 2) return move_small_blocks<1>(to, from, plane);
  if (size < 4) return move_small_blocks<2>(to, from, plane);
  if (size < 8) return move_small_blocks<4>(to, from, plane);
  if (size < 16) return move_small_blocks<8>(to, from, plane);
  if (size <= 32) return move_small_blocks<16>(to, from, plane);
  if (!streams || size < kShortestStreamed)
    return move_in_tiles(to, from, plane,
                         [size](std::byte* place, const std::byte* block) { std::memcpy(place, block, size); });
  const std::int64_t ahead = plane.block > 2 * kReadAheadBytes
                                 ? kReadAheadBytes
                                 : (kReadAheadBytes + plane.block - 1) / plane.block * plane.columns.from_stride;
  move_each(to, from, plane.rows, plane.columns,
            [size, ahead](std::byte* place, const std::byte* block) { stream_bytes(place, block, size, ahead); });
}

}  // namespace tensord
