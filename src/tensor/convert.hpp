#pragma once

#include <tensord/dtype.hpp>

#include <cstddef>
#include <cstdint>
#include <span>

// Converts between float16, bfloat16, float32 and float64 as torch does: to the nearest value, with ties to even. A NaN
// stays a NaN, with any payload. Narrower floats are quantised formats, and are left alone.
namespace tensord {

[[nodiscard]] bool is_convertible(DType dtype);
// Throws `invalid_argument` for a dtype that a caller may not ask for.
void require_convertible(DType dtype);

// Contiguous elements, at any alignment, that do not overlap. Both dtypes are convertible, or they are the same one of
// whole bytes.
struct Conversion {
  std::byte* to;
  DType to_dtype;
  const std::byte* from;
  DType from_dtype;
  std::uint64_t elements;
};

// With `streams`, the result may bypass the caches, as suits a part of one that is too large for them.
void convert(const Conversion& conversion, bool streams = false);
// On all cores, if there is enough to do.
void convert_all(std::span<const Conversion> conversions);

}  // namespace tensord
