#include "tensor/transpose.hpp"

#if defined(__x86_64__)
#include <immintrin.h>
#endif

#include <algorithm>
#include <bit>
#include <cstring>
#include <utility>

namespace tensord {
namespace {

constexpr std::int64_t kLaneBytes = 16;
constexpr std::int64_t kLineBytes = 64;

// The vectors of any processor. All are passed by reference, since AVX2 changes how they would be passed by value.
struct OneLane {
  using Vector = std::uint8_t __attribute__((vector_size(kLaneBytes)));
  static constexpr std::int64_t kLanes = 1;

  static void load(Vector& vector, const std::byte* from, std::int64_t /*to_next_lane*/) {
    std::memcpy(&vector, from, sizeof vector);
  }

  template <int kBlock, int kStart, int... kPlace>
  static Vector zipped(const Vector& a, const Vector& b, std::integer_sequence<int, kPlace...> /*places*/) {
#if defined(__clang__)
    return __builtin_shufflevector(
        a, b, (kStart + kPlace / kBlock % 2 * kLaneBytes + kPlace / (2 * kBlock) * kBlock + kPlace % kBlock)...);
#else
    return __builtin_shuffle(
        a, b,
        Vector{(kStart + kPlace / kBlock % 2 * kLaneBytes + kPlace / (2 * kBlock) * kBlock + kPlace % kBlock)...});
#endif
  }

  // The blocks of `a` and `b` in turns.
  template <int kBlock>
  static void zip(Vector& low, Vector& high, const Vector& a, const Vector& b) {
    low = zipped<kBlock, 0>(a, b, std::make_integer_sequence<int, kLaneBytes>());
    high = zipped<kBlock, kLaneBytes / 2>(a, b, std::make_integer_sequence<int, kLaneBytes>());
  }
};

#if defined(__x86_64__)
// NOLINTBEGIN(portability-simd-intrinsics)
struct TwoLanes {
  using Vector = __m256i;
  static constexpr std::int64_t kLanes = 2;

  [[gnu::target("avx2")]] static void load(Vector& vector, const std::byte* from, std::int64_t to_next_lane) {
    vector = _mm256_inserti128_si256(_mm256_castsi128_si256(_mm_loadu_si128(reinterpret_cast<const __m128i_u*>(from))),
                                     _mm_loadu_si128(reinterpret_cast<const __m128i_u*>(from + to_next_lane)), 1);
  }

  template <int kBlock>
  [[gnu::target("avx2")]] static void zip(Vector& low, Vector& high, const Vector& a, const Vector& b) {
    if constexpr (kBlock == 1) {
      low = _mm256_unpacklo_epi8(a, b);
      high = _mm256_unpackhi_epi8(a, b);
    } else if constexpr (kBlock == 2) {
      low = _mm256_unpacklo_epi16(a, b);
      high = _mm256_unpackhi_epi16(a, b);
    } else if constexpr (kBlock == 4) {
      low = _mm256_unpacklo_epi32(a, b);
      high = _mm256_unpackhi_epi32(a, b);
    } else {
      low = _mm256_unpacklo_epi64(a, b);
      high = _mm256_unpackhi_epi64(a, b);
    }
  }
};
// NOLINTEND(portability-simd-intrinsics)
#endif

// Transposes one square in each lane. Zipping the first half of its vectors with the second, as often as the side can
// be halved, does that.
template <class Lanes, int kBlock>
[[gnu::always_inline]] inline void transpose_squares(std::byte* to, std::int64_t to_stride, const std::byte* from,
                                                     std::int64_t from_stride) {
  constexpr int kSide = kLaneBytes / kBlock;
  constexpr int kRounds = std::countr_zero(unsigned{kSide});
  typename Lanes::Vector vectors[kRounds + 1][kSide];
#pragma GCC unroll 16
  for (int at = 0; at < kSide; ++at) Lanes::load(vectors[0][at], from + at * from_stride, kSide * from_stride);
  if constexpr (kRounds > 0) {
#pragma GCC unroll 4
    for (int round = 0; round < kRounds; ++round) {
#pragma GCC unroll 8
      for (int at = 0; at < kSide; at += 2) {
        Lanes::template zip<kBlock>(vectors[round + 1][at], vectors[round + 1][at + 1], vectors[round][at / 2],
                                    vectors[round][(kSide + at) / 2]);
      }
    }
  }
#pragma GCC unroll 16
  for (int at = 0; at < kSide; ++at) std::memcpy(to + at * to_stride, &vectors[kRounds][at], sizeof vectors[0][0]);
}

// At a ragged edge, the last squares overlap those before them.
template <class Lanes, int kBlock>
[[gnu::always_inline]] inline void transpose_tile(std::byte* to, const std::byte* from, const CopyPlane& tile) {
  constexpr std::int64_t kHeight = kLaneBytes / kBlock;
  constexpr std::int64_t kWidth = kHeight * Lanes::kLanes;
  const CopyAxis rows = tile.rows;
  const CopyAxis columns = tile.columns;
  for (std::int64_t left = 0; left < columns.extent; left += kWidth) {
    const std::int64_t column = std::min(left, columns.extent - kWidth);
    for (std::int64_t top = 0; top < rows.extent; top += kHeight) {
      const std::int64_t row = std::min(top, rows.extent - kHeight);
      const std::byte* const square = from + (column * columns.from_stride + row * kBlock);
      // The processor does not foresee reads that are so far apart.
      if (top * kBlock % kLineBytes == 0) {
#pragma GCC unroll 8
        for (std::int64_t at = kWidth; at < 2 * kWidth; ++at) prefetch(square, at * columns.from_stride);
      }
      transpose_squares<Lanes, kBlock>(to + (row * rows.to_stride + column * kBlock), rows.to_stride, square,
                                       columns.from_stride);
    }
  }
}

#if defined(__x86_64__)
template <int kBlock>
[[gnu::target("avx2"), gnu::flatten]] void transpose_with_avx2(std::byte* to, const std::byte* from,
                                                               const CopyPlane& tile) {
  transpose_tile<TwoLanes, kBlock>(to, from, tile);
}
#endif

template <int kBlock>
[[gnu::flatten]] void transpose_blocks(std::byte* to, const std::byte* from, const CopyPlane& tile) {
  transpose_tile<OneLane, kBlock>(to, from, tile);
}

template <int kBlock>
void transpose_with([[maybe_unused]] InstructionSet set, std::byte* to, const std::byte* from, const CopyPlane& tile) {
#if defined(__x86_64__)
  if (set >= InstructionSet::avx2 && tile.columns.extent * kBlock >= TwoLanes::kLanes * kLaneBytes)
    return transpose_with_avx2<kBlock>(to, from, tile);
#endif
  transpose_blocks<kBlock>(to, from, tile);
}

void transpose(InstructionSet set, std::byte* to, const std::byte* from, const CopyPlane& tile) {
  if (!Transposer::suits(tile)) return copy_blocks(to, from, tile);
  switch (tile.block) {
    case 1: return transpose_with<1>(set, to, from, tile);
    case 2: return transpose_with<2>(set, to, from, tile);
    case 4: return transpose_with<4>(set, to, from, tile);
    case 8: return transpose_with<8>(set, to, from, tile);
    default: return transpose_with<kLaneBytes>(set, to, from, tile);
  }
}

}  // namespace

bool Transposer::suits(const CopyPlane& plane) {
  const auto& [rows, columns, block] = plane;
  return kLaneBytes % block == 0 && rows.from_stride == block && columns.to_stride == block &&
         std::min(rows.extent, columns.extent) * block >= kLaneBytes;
}

// Rows that lie a power of two apart evict each other from the cache. So a tile is transposed into a staging area,
// whose rows do not, and each of them is then written in one run.
void Transposer::copy(std::byte* to, const std::byte* from, const CopyPlane& plane) {
  // Memory is read and written in runs of at least this length.
  constexpr std::int64_t kRunBytes = 512;
  constexpr std::int64_t kPitch = kRunBytes + kLineBytes;
  constexpr std::int64_t kFitsInCache = 16 * kKiB;
  const auto& [rows, columns, block] = plane;
  if (rows.extent * columns.extent * block <= kFitsInCache) return transpose(set_, to, from, plane);
  const std::int64_t most_rows = block == 1 ? kRunBytes : kRunBytes / 2;
  if (!staging_) staging_ = std::make_unique_for_overwrite<std::byte[]>(kRunBytes * kPitch + kLineBytes);
  std::byte* const staging = staging_.get() + -reinterpret_cast<std::uintptr_t>(staging_.get()) % kLineBytes;
  const std::int64_t most_columns = kRunBytes / block;
  for (std::int64_t top = 0; top < rows.extent; top += most_rows) {
    const std::int64_t height = std::min(most_rows, rows.extent - top);
    for (std::int64_t left = 0; left < columns.extent; left += most_columns) {
      const std::int64_t width = std::min(most_columns, columns.extent - left);
      transpose(set_, staging, from + (top * block + left * columns.from_stride),
                {{height, kPitch, block}, {width, block, columns.from_stride}, block});
      copy_blocks(to + (top * rows.to_stride + left * block), staging,
                  {{}, {height, rows.to_stride, kPitch}, width * block}, streams_);
    }
  }
}

}  // namespace tensord
