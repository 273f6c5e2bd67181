#include "tensor/convert.hpp"

#if defined(__x86_64__)
#include <cpuid.h>
#include <immintrin.h>
#endif

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <vector>

#include "base/fail.hpp"
#include "base/parallel.hpp"
#include "base/sizes.hpp"
#include "tensor/vectors.hpp"

namespace tensord {
namespace {

template <DType kType>
constexpr std::size_t kFloatBytes = kType == DType::float64 ? 8 : (kType == DType::float32 ? 4 : 2);

// Four elements at a time, in the vectors that every x86-64 and every aarch64 processor has.
namespace four {

using Halves = std::uint16_t __attribute__((vector_size(8)));
using Words = std::int32_t __attribute__((vector_size(16)));
using Bits = std::uint32_t __attribute__((vector_size(16)));
using Floats = float __attribute__((vector_size(16)));
using Doubles = double __attribute__((vector_size(32)));

constexpr std::uint32_t kInfinity = 0x7f800000;
// The difference between the exponents' biases of float32 and float16.
constexpr std::uint32_t kRebias = (127 - 15) << 23;
constexpr std::uint32_t kLeastNormalHalf = kRebias + (1 << 23);

Bits bits_in(Floats values) { return std::bit_cast<Bits>(values); }
Floats floats_in(Bits bits) { return std::bit_cast<Floats>(bits); }

// `then` where the magnitude exceeds the bound, and elsewhere `otherwise`.
Bits if_above(Bits magnitude, std::uint32_t bound, Bits then, Bits otherwise) {
  const auto mask = std::bit_cast<Bits>(std::bit_cast<Words>(magnitude) > static_cast<std::int32_t>(bound));
  return (mask & then) | (~mask & otherwise);
}

Bits from_half(Bits half) {
  const Bits magnitude = half & 0x7fff;
  const Bits normal = (magnitude << 13) + kRebias;
  const Bits subnormal = bits_in(__builtin_convertvector(std::bit_cast<Words>(magnitude), Floats) * 0x1p-24F);
  return (half & 0x8000) << 16 |
         if_above(magnitude, 0x7bff, normal + kRebias, if_above(magnitude, 0x3ff, normal, subnormal));
}

Bits to_half(Bits bits) {
  const Bits magnitude = bits & 0x7fffffff;
  const Bits normal = (magnitude - kRebias + 0xfff + (magnitude >> 13 & 1)) >> 13;
  // The last place of 0.5 is the step between subnormal halves, so the addition does the rounding.
  const Bits subnormal = bits_in(floats_in(magnitude) + 0.5F) - std::bit_cast<std::uint32_t>(0.5F);
  const Bits beyond = if_above(magnitude, kInfinity, Bits{} + 0x7e00, Bits{} + 0x7c00);
  return (bits >> 16 & 0x8000) | if_above(magnitude, std::bit_cast<std::uint32_t>(65520.F), beyond,
                                          if_above(magnitude, kLeastNormalHalf, normal, subnormal));
}

Bits to_bfloat(Bits bits) {
  return if_above(bits & 0x7fffffff, kInfinity, Bits{} + 0x7fc0, (bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

// Rounds towards zero, and sets the last bit if something was lost. Rounding that to 16 bits gives what one step would.
Floats rounded_to_odd(const Doubles& exact) {
  const Floats nearest = __builtin_convertvector(exact, Floats);
  const Doubles back = __builtin_convertvector(nearest, Doubles);
  const Bits is_above = __builtin_convertvector(back > exact, Bits);
  const Bits is_below = __builtin_convertvector(back < exact, Bits);
  const Bits is_negative = -(bits_in(nearest) >> 31);
  const Bits is_further_out = (is_negative & is_below) | (~is_negative & is_above);
  return floats_in((bits_in(nearest) - (is_further_out & 1)) | ((is_above | is_below) & 1));
}

template <DType kType, DType kTo>
Floats load(const std::byte* from) {
  if constexpr (kType == DType::float64) {
    Doubles doubles;
    std::memcpy(&doubles, from, sizeof doubles);
    return kFloatBytes<kTo> == 2 ? rounded_to_odd(doubles) : __builtin_convertvector(doubles, Floats);
  } else if constexpr (kType == DType::float32) {
    Floats floats;
    std::memcpy(&floats, from, sizeof floats);
    return floats;
  } else {
    Halves halves;
    std::memcpy(&halves, from, sizeof halves);
    const Bits bits = __builtin_convertvector(halves, Bits);
    return floats_in(kType == DType::bfloat16 ? bits << 16 : from_half(bits));
  }
}

template <DType kType>
void store(std::byte* to, Floats values) {
  if constexpr (kType == DType::float64) {
    const Doubles doubles = __builtin_convertvector(values, Doubles);
    std::memcpy(to, &doubles, sizeof doubles);
  } else if constexpr (kType == DType::float32) {
    std::memcpy(to, &values, sizeof values);
  } else {
    const Bits bits = kType == DType::bfloat16 ? to_bfloat(bits_in(values)) : to_half(bits_in(values));
    const Halves halves = __builtin_convertvector(bits, Halves);
    std::memcpy(to, &halves, sizeof halves);
  }
}

template <DType kTo, DType kFrom>
void convert(std::byte* to, const std::byte* from, std::uint64_t count) {
  for (; count >= 4; count -= 4, to += 4 * kFloatBytes<kTo>, from += 4 * kFloatBytes<kFrom>)
    store<kTo>(to, load<kFrom, kTo>(from));
  if (count == 0) return;
  std::array<std::byte, sizeof(Doubles)> last{};
  std::memcpy(last.data(), from, count * kFloatBytes<kFrom>);
  store<kTo>(last.data(), load<kFrom, kTo>(last.data()));
  std::memcpy(to, last.data(), count * kFloatBytes<kTo>);
}

}  // namespace four

#if defined(__x86_64__)
// Eight at a time with AVX2 and F16C, for all but float64.
namespace eight {

bool is_available() {
  static const bool available = [] {
    std::array<unsigned, 4> registers{};
    auto& [eax, ebx, ecx, edx] = registers;
    return best_instruction_set() >= InstructionSet::avx2 && __get_cpuid(1, &eax, &ebx, &ecx, &edx) != 0 &&
           (ecx & bit_F16C) != 0;
  }();
  return available;
}

// NOLINTBEGIN(portability-simd-intrinsics)
template <DType kType>
[[gnu::target("avx2,f16c")]] __m256 load(const std::byte* from) {
  if constexpr (kType == DType::float32) return _mm256_loadu_ps(reinterpret_cast<const float*>(from));
  const __m128i halves = _mm_loadu_si128(reinterpret_cast<const __m128i_u*>(from));
  if constexpr (kType == DType::float16) return _mm256_cvtph_ps(halves);
  return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(halves), 16));
}

template <bool kStreams>
[[gnu::target("avx2,f16c")]] void store_halves(std::byte* to, __m128i halves) {
  if constexpr (kStreams) return _mm_stream_si128(reinterpret_cast<__m128i*>(to), halves);
  _mm_storeu_si128(reinterpret_cast<__m128i_u*>(to), halves);
}

// To stream, `to` must be aligned to the size of the eight.
template <DType kType, bool kStreams>
[[gnu::target("avx2,f16c")]] void store(std::byte* to, __m256 values) {
  if constexpr (kType == DType::float32) {
    if constexpr (kStreams) return _mm256_stream_ps(reinterpret_cast<float*>(to), values);
    _mm256_storeu_ps(reinterpret_cast<float*>(to), values);
  } else if constexpr (kType == DType::float16) {
    store_halves<kStreams>(to, _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
  } else {
    const __m256i bits = _mm256_castps_si256(values);
    const __m256i odd = _mm256_and_si256(_mm256_srli_epi32(bits, 16), _mm256_set1_epi32(1));
    const __m256i sum = _mm256_add_epi32(_mm256_add_epi32(bits, _mm256_set1_epi32(0x7fff)), odd);
    const __m256i is_nan = _mm256_castps_si256(_mm256_cmp_ps(values, values, _CMP_UNORD_Q));
    const __m256i words = _mm256_blendv_epi8(_mm256_srli_epi32(sum, 16), _mm256_set1_epi32(0x7fc0), is_nan);
    store_halves<kStreams>(to, _mm_packus_epi32(_mm256_castsi256_si128(words), _mm256_extracti128_si256(words, 1)));
  }
}
// NOLINTEND(portability-simd-intrinsics)

// Returns how many it has done.
template <DType kTo, DType kFrom, bool kStreams>
[[gnu::target("avx2,f16c")]] std::uint64_t convert(std::byte* to, const std::byte* from, std::uint64_t count) {
  std::uint64_t done = 0;
  for (; count - done >= 8; done += 8) {
    if constexpr (kStreams) prefetch(from + done * kFloatBytes<kFrom>, kReadAheadBytes);
    store<kTo, kStreams>(to + done * kFloatBytes<kTo>, load<kFrom>(from + done * kFloatBytes<kFrom>));
  }
  if constexpr (kStreams) finish_streaming();
  return done;
}

}  // namespace eight
#endif

template <DType kTo, DType kFrom>
void convert_between(std::byte* to, const std::byte* from, std::uint64_t count, [[maybe_unused]] bool streams) {
  std::uint64_t done = 0;
#if defined(__x86_64__)
  if constexpr (kTo != DType::float64 && kFrom != DType::float64) {
    const std::uint64_t lead = -reinterpret_cast<std::uintptr_t>(to) % (8 * kFloatBytes<kTo>);
    if (eight::is_available() && streams && lead % kFloatBytes<kTo> == 0 && count >= 8) {
      // The first eight are done in the ordinary way, and cover those before the first aligned address.
      if (lead != 0) eight::convert<kTo, kFrom, false>(to, from, 8);
      done = lead / kFloatBytes<kTo>;
      done += eight::convert<kTo, kFrom, true>(to + lead, from + done * kFloatBytes<kFrom>, count - done);
    } else if (eight::is_available()) {
      done = eight::convert<kTo, kFrom, false>(to, from, count);
    }
  }
#endif
  four::convert<kTo, kFrom>(to + done * kFloatBytes<kTo>, from + done * kFloatBytes<kFrom>, count - done);
}

// Calls `visit` with the dtype as a constant.
template <class Visit>
void with_float_type(DType dtype, const Visit& visit) {
  switch (dtype) {
    case DType::float16: return visit(std::integral_constant<DType, DType::float16>());
    case DType::bfloat16: return visit(std::integral_constant<DType, DType::bfloat16>());
    case DType::float32: return visit(std::integral_constant<DType, DType::float32>());
    case DType::float64: return visit(std::integral_constant<DType, DType::float64>());
    default: require_convertible(dtype);
  }
}

}  // namespace

bool is_convertible(DType dtype) {
  return dtype == DType::float16 || dtype == DType::bfloat16 || dtype == DType::float32 || dtype == DType::float64;
}

void require_convertible(DType dtype) {
  if (is_convertible(dtype)) return;
  fail(Code::invalid_argument, "floats cannot be converted to ", to_string(dtype),
       "; use float16, bfloat16, float32 or float64");
}

void convert(const Conversion& conversion, bool streams) {
  if (conversion.elements == 0) return;
  if (conversion.to_dtype == conversion.from_dtype) {
    std::memcpy(conversion.to, conversion.from, conversion.elements * (bits_of(conversion.to_dtype) / 8));
    return;
  }
  with_float_type(conversion.to_dtype, [&](auto to) {
    with_float_type(conversion.from_dtype, [&](auto from) {
      convert_between<decltype(to)::value, decltype(from)::value>(conversion.to, conversion.from, conversion.elements,
                                                                  streams);
    });
  });
}

void convert_all(std::span<const Conversion> conversions) {
  constexpr std::uint64_t kPieceElements = kMiB;
  // Less is not worth starting a thread, and more threads only compete for the memory bus.
  constexpr std::uint64_t kElementsForEachThread = 2 * kMiB;
  constexpr std::uint64_t kMostThreads = 8;
  std::vector<Conversion> pieces;
  std::uint64_t total = 0;
  std::uint64_t bytes = 0;
  for (const auto& [to, to_dtype, from, from_dtype, elements] : conversions) {
    for (std::uint64_t at = 0; at < elements; at += kPieceElements) {
      pieces.push_back({to + at * (bits_of(to_dtype) / 8), to_dtype, from + at * (bits_of(from_dtype) / 8), from_dtype,
                        std::min(kPieceElements, elements - at)});
    }
    total += elements;
    bytes += elements * (bits_of(to_dtype) / 8);
  }
  const auto threads = std::min<std::uint64_t>({total / kElementsForEachThread + 1, kMostThreads, usable_cores()});
  parallel_for(pieces.size(), static_cast<unsigned>(threads),
               [&](std::size_t index) { convert(pieces[index], bytes >= kLeastStreamedBytes); });
}

}  // namespace tensord
