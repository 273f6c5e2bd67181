#include "tensor/layout.hpp"

#include <algorithm>
#include <cstring>

#include "base/sizes.hpp"
#include "tensor/dtype_table.hpp"

namespace tensord {
namespace {

[[noreturn, gnu::cold]] void fail_too_large(Dims shape) {
  fail(Code::invalid_argument, "shape ", format_dims(shape), " overflows: a tensor spans at most ",
       format_bytes(kMaxBytes));
}

[[noreturn, gnu::cold]] void fail_negative(Dims shape) {
  fail(Code::invalid_argument, "shape ", format_dims(shape), " has a negative extent");
}

std::uint64_t magnitude(std::int64_t value) { return value < 0 ? -static_cast<std::uint64_t>(value) : value; }

}  // namespace

void Layout::assign(DType dtype, Dims shape) {
  if (try_assign(dtype, shape)) return;
  const std::uint8_t bits = facts_of(dtype).bits;
  if (shape.size() > kMaxRank) {
    fail(Code::invalid_argument, "a tensor has at most ", kMaxRank, " dimensions, not ", shape.size());
  }
  if (fill(resize(shape.size()), dtype, bits, shape)) return;
  if (std::ranges::any_of(shape, [](std::int64_t extent) { return extent < 0; })) fail_negative(shape);
  fail_too_large(shape);
}

void Layout::assign(DType dtype, Dims shape, Dims strides, std::uint64_t offset) {
  assign(dtype, shape);
  if (!strides.empty()) return set_offset(offset, set_strides(strides));
  offset_ = offset;
  if (offset > kMaxBytes - nbytes()) fail_too_large(shape);
}

Layout Layout::from_lowest_byte(DType dtype, Dims shape, Dims strides) {
  Layout layout(dtype, shape);
  const std::uint64_t below = layout.set_strides(strides);
  layout.set_offset(below, below);
  return layout;
}

std::uint64_t Layout::set_strides(Dims strides) {
  if (strides.empty()) return 0;
  if (packed()) fail(Code::invalid_argument, to_string(dtype_), " is packed, so its tensors cannot have strides");
  if (strides.size() != rank_) {
    fail(Code::invalid_argument, "strides ", format_dims(strides), " do not match shape ", format_dims(shape()));
  }
  std::int64_t* dims = spilled_ ? spilled_.get() : inline_;
  std::uint64_t below = 0;
  for (std::size_t axis = 0; axis < rank_; ++axis) {
    const std::uint64_t step = magnitude(strides[axis]);
    std::uint64_t reach = 0;
    if (step > kMaxBytes || __builtin_mul_overflow(step, std::max<std::int64_t>(dims[axis] - 1, 0), &reach) ||
        reach > kMaxBytes) {
      fail(Code::invalid_argument, "strides ", format_dims(strides), " overflow with shape ", format_dims(shape()));
    }
    if (strides[axis] < 0) below += reach;
    dims[rank_ + axis] = strides[axis];
  }
  return elements_ == 0 ? 0 : below;
}

void Layout::set_offset(std::uint64_t offset, std::uint64_t reach_below) {
  offset_ = offset;
  if (offset < reach_below) {
    fail(Code::invalid_argument, "the view starts ", reach_below - offset, " bytes before its buffer");
  }
  if (offset > kMaxBytes || extent().end > kMaxBytes) fail_too_large(shape());
}

std::int64_t* Layout::resize(std::size_t rank) {
  rank_ = static_cast<std::uint8_t>(rank);
  if (rank <= kInlineRank) {
    spilled_.reset();
    return inline_;
  }
  spilled_ = std::make_unique<std::int64_t[]>(2 * rank);
  return spilled_.get();
}

void Layout::copy_fields(const Layout& other) {
  offset_ = other.offset_;
  elements_ = other.elements_;
  dtype_ = other.dtype_;
  bits_ = other.bits_;
  rank_ = other.rank_;
  // All of it: a copy of a fixed size is a few vector moves.
  std::memcpy(inline_, other.inline_, sizeof inline_);
}

Layout& Layout::operator=(const Layout& other) {
  if (this == &other) return *this;
  std::int64_t* dims = resize(other.rank_);
  if (other.spilled_) std::copy_n(other.spilled_.get(), 2 * other.rank_, dims);
  copy_fields(other);
  return *this;
}

Layout& Layout::operator=(Layout&& other) noexcept {
  if (this == &other) return *this;
  copy_fields(other);
  spilled_ = std::move(other.spilled_);
  if (spilled_) other.rank_ = 0;
  return *this;
}

bool Layout::contiguous() const {
  if (elements_ == 0 || packed()) return true;
  std::int64_t expected = item_size();
  for (std::size_t axis = rank_; axis-- > 0;) {
    if (shape()[axis] != 1 && strides()[axis] != expected) return false;
    expected *= shape()[axis];
  }
  return true;
}

void Layout::require_within(std::uint64_t buffer_size) const {
  if (const std::uint64_t end = extent().end; end > buffer_size) {
    fail(Code::invalid_argument, "the view reaches byte ", end, " of a buffer of ", buffer_size, " bytes");
  }
}

Layout Layout::at_offset(std::uint64_t offset) const { return {dtype_, shape(), strides(), offset}; }

bool Layout::operator==(const Layout& other) const {
  return dtype_ == other.dtype_ && offset_ == other.offset_ && shape() == other.shape() && strides() == other.strides();
}

std::string format_dims(Dims dims) {
  std::string text;
  for (const std::int64_t value : dims) text += cat(text.empty() ? "" : ", ", value);
  return cat("[", text, "]");
}

}  // namespace tensord
