#pragma once

#include <tensord/dims.hpp>
#include <tensord/dtype.hpp>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>

#include "base/sizes.hpp"
#include "tensor/dtype_table.hpp"

namespace tensord {

inline constexpr std::size_t kMaxRank = 64;

// The bytes [begin, end) of a buffer.
struct ByteRange {
  std::uint64_t begin = 0;
  std::uint64_t end = 0;

  [[nodiscard]] bool empty() const { return begin >= end; }
  [[nodiscard]] std::uint64_t size() const { return end - begin; }
  [[nodiscard]] bool overlaps(ByteRange other) const {
    return !empty() && !other.empty() && begin < other.end && other.begin < end;
  }
  bool operator==(const ByteRange&) const = default;
};

// Where a tensor's elements lie in a buffer. Every way of making one checks its arithmetic, so that all of its elements
// lie in [0, kMaxBytes) and nothing derived from it overflows. Ranks up to 8 need no heap.
class Layout {
 public:
  static constexpr std::size_t kInlineRank = 8;

  // No elements, of type uint8.
  Layout() : rank_(1) {
    inline_[0] = 0;
    inline_[1] = 1;
  }
  // Contiguous, in row-major order, at offset 0.
  Layout(DType dtype, Dims shape) { assign(dtype, shape); }
  void assign(DType dtype, Dims shape);
  // The same for the hot paths, which reads each extent once. It returns false where assign() would throw or use the
  // heap, and the layout must then be assigned again.
  template <class Extents>
  [[nodiscard]] bool try_assign(DType dtype, const Extents& shape) {
    const std::size_t index = static_cast<std::size_t>(dtype) - 1;
    return index < kDTypes.size() && shape.size() <= kInlineRank && !spilled_ &&
           fill(inline_, dtype, kDTypes[index].bits, shape);
  }
  // `strides` and `offset`, that of the first element, are in bytes. Empty strides mean contiguous.
  Layout(DType dtype, Dims shape, Dims strides, std::uint64_t offset) { assign(dtype, shape, strides, offset); }
  void assign(DType dtype, Dims shape, Dims strides, std::uint64_t offset);
  // The same, at the offset that puts its lowest byte at 0, which is above 0 only with negative strides.
  static Layout from_lowest_byte(DType dtype, Dims shape, Dims strides);

  Layout(const Layout& other) { *this = other; }
  Layout& operator=(const Layout& other);
  Layout(Layout&& other) noexcept { *this = std::move(other); }
  Layout& operator=(Layout&& other) noexcept;
  ~Layout() = default;

  [[nodiscard]] DType dtype() const { return dtype_; }
  [[nodiscard]] std::size_t rank() const { return rank_; }
  [[nodiscard]] Dims shape() const { return {dims(), rank_}; }
  // Empty for a packed dtype.
  [[nodiscard]] Dims strides() const { return {dims() + rank_, packed() ? std::size_t{0} : rank_}; }
  [[nodiscard]] std::uint64_t offset() const { return offset_; }
  [[nodiscard]] std::uint64_t elements() const { return elements_; }
  // The size of a contiguous copy.
  [[nodiscard]] std::uint64_t nbytes() const { return (elements_ * bits_ + 7) / 8; }
  // Whether elements are narrower than a byte; item_size() is then 0.
  [[nodiscard]] bool packed() const { return bits_ < 8; }
  [[nodiscard]] std::int64_t item_size() const { return bits_ / 8; }
  [[nodiscard]] bool contiguous() const;
  // From the lowest byte of any element to just past the highest.
  [[nodiscard]] ByteRange extent() const {
    if (elements_ == 0 || packed()) return {offset_, offset_ + nbytes()};
    ByteRange range{offset_, offset_ + item_size()};
    const std::int64_t* extents = dims();
    for (std::size_t axis = 0; axis < rank_; ++axis) {
      const std::int64_t reach = extents[rank_ + axis] * (extents[axis] - 1);
      (reach < 0 ? range.begin : range.end) += reach;
    }
    return range;
  }

  // Throws unless every element lies in a buffer of this size.
  void require_within(std::uint64_t buffer_size) const;
  [[nodiscard]] Layout at_offset(std::uint64_t offset) const;

  bool operator==(const Layout& other) const;

 private:
  [[nodiscard]] const std::int64_t* dims() const { return spilled_ ? spilled_.get() : inline_; }
  // False if an extent is negative, or the elements would span too much.
  template <class Extents>
  bool fill(std::int64_t* dims, DType dtype, std::uint8_t bits, const Extents& shape) {
    const std::size_t rank = shape.size();
    offset_ = 0;
    dtype_ = dtype;
    bits_ = bits;
    rank_ = static_cast<std::uint8_t>(rank);
    // An extent of 0 counts as 1 in `span`, so that the strides of a tensor without elements are in range too.
    std::uint64_t span = (bits + 7U) / 8;
    std::uint64_t elements = 1;
    for (std::size_t axis = rank; axis-- > 0;) {
      const auto extent = static_cast<std::uint64_t>(shape[axis]);
      dims[axis] = static_cast<std::int64_t>(extent);
      dims[rank + axis] = static_cast<std::int64_t>(span);
      if (__builtin_mul_overflow(span, std::max<std::uint64_t>(extent, 1), &span) || span > kMaxBytes) return false;
      elements *= extent;
    }
    elements_ = elements;
    return true;
  }
  std::int64_t* resize(std::size_t rank);
  void copy_fields(const Layout& other);
  // Takes the strides, and returns how far below the first element the lowest byte lies.
  std::uint64_t set_strides(Dims strides);
  void set_offset(std::uint64_t offset, std::uint64_t reach_below);

  std::uint64_t offset_ = 0;
  std::uint64_t elements_ = 0;
  DType dtype_ = DType::uint8;
  std::uint8_t bits_ = 8;
  std::uint8_t rank_ = 0;
  std::unique_ptr<std::int64_t[]> spilled_;
  std::int64_t inline_[2 * kInlineRank];  // The shape, then the strides.
};

// "[2, 3]"
std::string format_dims(Dims dims);

}  // namespace tensord
