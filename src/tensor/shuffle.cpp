#include "tensor/shuffle.hpp"

#if defined(__x86_64__)
#include <immintrin.h>
#define TENSORD_PERMUTES_BYTES [[gnu::target("avx2")]]
#elif defined(__aarch64__)
#include <arm_neon.h>
#define TENSORD_PERMUTES_BYTES
#endif

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <numeric>
#include <span>

namespace tensord {
namespace {

#if defined(TENSORD_PERMUTES_BYTES)

using Sixteen = std::uint8_t __attribute__((vector_size(Shuffle::kVectorBytes)));

// NOLINTBEGIN(portability-simd-intrinsics)
#if defined(__x86_64__)
constexpr InstructionSet kLeastToPermute = InstructionSet::avx2;
TENSORD_PERMUTES_BYTES Sixteen picked(Sixteen bytes, Sixteen picks) {
  return reinterpret_cast<Sixteen>(
      _mm_shuffle_epi8(reinterpret_cast<__m128i>(bytes), reinterpret_cast<__m128i>(picks)));
}
TENSORD_PERMUTES_BYTES void stream(std::byte* to, Sixteen bytes) {
  _mm_stream_si128(reinterpret_cast<__m128i*>(to), reinterpret_cast<__m128i>(bytes));
}
#else
constexpr InstructionSet kLeastToPermute = InstructionSet::baseline;
Sixteen picked(Sixteen bytes, Sixteen picks) { return vqtbl1q_u8(bytes, picks); }
void stream(std::byte* to, Sixteen bytes) { std::memcpy(to, &bytes, sizeof bytes); }
#endif
// NOLINTEND(portability-simd-intrinsics)

template <std::size_t kLoads, std::size_t kStores>
TENSORD_PERMUTES_BYTES void shuffle_groups(std::byte* to, const std::byte* from, CopyAxis groups,
                                           const Shuffle::Steps& steps, bool streams) {
  // Copies, which the compiler can keep in registers although the stores may alias anything.
  const auto loads = steps.loads;
  const auto stores = steps.stores;
  const std::int64_t ahead = groups.from_stride < 0 ? -kReadAheadBytes : kReadAheadBytes;
  Sixteen picks[kStores][kLoads];
#pragma GCC unroll 16
  for (std::size_t at = 0; at < kStores * kLoads; ++at)
    std::memcpy(&picks[at / kLoads][at % kLoads], steps.picks[at / kLoads][at % kLoads].data(), sizeof(Sixteen));

  for (std::int64_t group = 0; group < groups.extent; ++group) {
    Sixteen results[kStores] = {};
#pragma GCC unroll 4
    for (std::size_t load = 0; load < kLoads; ++load) {
      const std::byte* const place = from + (group * groups.from_stride + loads[load]);
      prefetch(place, ahead);
      Sixteen bytes;
      std::memcpy(&bytes, place, sizeof bytes);
#pragma GCC unroll 4
      for (std::size_t store = 0; store < kStores; ++store) results[store] |= picked(bytes, picks[store][load]);
    }
#pragma GCC unroll 4
    for (std::size_t store = 0; store < kStores; ++store) {
      std::byte* const place = to + (group * groups.to_stride + stores[store]);
      if (streams) {
        stream(place, results[store]);
      } else {
        std::memcpy(place, &results[store], sizeof(Sixteen));
      }
    }
  }
}

template <std::size_t kLoads>
constexpr std::array<Shuffle::Kernel, Shuffle::kMostVectors> kShufflesOf{
    shuffle_groups<kLoads, 1>, shuffle_groups<kLoads, 2>, shuffle_groups<kLoads, 3>, shuffle_groups<kLoads, 4>};

Shuffle::Kernel shuffle_kernel(std::size_t loads, std::size_t stores, InstructionSet set) {
  static constexpr std::array kKernels{kShufflesOf<1>, kShufflesOf<2>, kShufflesOf<3>, kShufflesOf<4>};
  return set < kLeastToPermute ? nullptr : kKernels[loads - 1][stores - 1];
}

#else

Shuffle::Kernel shuffle_kernel(std::size_t /*loads*/, std::size_t /*stores*/, InstructionSet /*set*/) {
  return nullptr;
}

#endif

// One byte of a group, by its offsets on the two sides.
struct MovedByte {
  std::int64_t to;
  std::int64_t from;
  std::size_t place_in_stores;
};

}  // namespace

std::optional<Shuffle> Shuffle::plan(const CopyPlane& plane, InstructionSet set) {
  constexpr std::int64_t kMostBytes = kMostVectors * kVectorBytes;
  const auto& [rows, columns, block] = plane;
  // The gaps that are read must be too short to have a page of their own.
  const std::int64_t step = std::abs(columns.from_stride);
  if (step == 0 || step > kMostBytes || rows.extent > kMostBytes || block > kMostBytes) return std::nullopt;
  Shuffle shuffle;
  shuffle.group_ = kVectorBytes / std::gcd(kVectorBytes, columns.to_stride);
  const std::int64_t size = shuffle.group_ * rows.extent * block;
  if (size > kMostBytes || size % kVectorBytes != 0 || columns.extent < shuffle.group_) return std::nullopt;

  std::array<MovedByte, kMostBytes> room{};
  const std::span bytes(room.data(), size);
  auto next = bytes.begin();
  for (std::int64_t row = 0; row < rows.extent; ++row) {
    for (std::int64_t column = 0; column < shuffle.group_; ++column) {
      for (std::int64_t at = 0; at < block; ++at) {
        *next++ = {row * rows.to_stride + column * columns.to_stride + at,
                   row * rows.from_stride + column * columns.from_stride + at, 0};
      }
    }
  }

  Steps& steps = shuffle.steps_;
  std::ranges::sort(bytes, {}, &MovedByte::to);
  for (std::size_t at = 0; at < bytes.size(); ++at) {
    if (at % kVectorBytes == 0) {
      steps.stores[at / kVectorBytes] = bytes[at].to;
    } else if (bytes[at].to != bytes[at - 1].to + 1) {
      return std::nullopt;
    }
    bytes[at].place_in_stores = at;
  }

  std::memset(steps.picks.data(), 0xff, sizeof steps.picks);
  std::ranges::sort(bytes, {}, &MovedByte::from);
  std::size_t loads = 0;
  for (next = bytes.begin(); next != bytes.end(); ++loads) {
    if (loads == kMostVectors) return std::nullopt;
    const std::int64_t start = steps.loads[loads] = next->from;
    for (; next != bytes.end() && next->from < start + kVectorBytes; ++next) {
      steps.picks[next->place_in_stores / kVectorBytes][loads][next->place_in_stores % kVectorBytes] =
          static_cast<std::uint8_t>(next->from - start);
    }
    const std::int64_t surplus = start + kVectorBytes - 1 - (next - 1)->from;
    shuffle.margin_ = std::max(shuffle.margin_, (surplus + step - 1) / step);
  }
  shuffle.kernel_ = shuffle_kernel(loads, bytes.size() / kVectorBytes, set);
  return shuffle.kernel_ != nullptr ? std::optional(shuffle) : std::nullopt;
}

void Shuffle::copy(std::byte* to, const std::byte* from, const CopyPlane& plane, bool streams) const {
  const CopyAxis& columns = plane.columns;
  const std::int64_t count = columns.extent - margin_;
  if (count < group_) return copy_blocks(to, from, plane);
  const auto shuffle = [&](std::int64_t column, std::int64_t groups) {
    std::byte* const first = to + column * columns.to_stride;
    // Only aligned vectors can be streamed, and it pays only for long runs.
    constexpr std::int64_t kFewestStreamedGroups = 256;
    const auto is_aligned = [&](std::int64_t store) {
      return (reinterpret_cast<std::uintptr_t>(first) + store) % kVectorBytes == 0;
    };
    kernel_(first, from + column * columns.from_stride,
            {groups, group_ * columns.to_stride, group_ * columns.from_stride}, steps_,
            streams && groups >= kFewestStreamedGroups && std::ranges::all_of(steps_.stores, is_aligned));
  };
  const bool is_reversed = columns.from_stride < 0;
  const std::int64_t start = is_reversed ? margin_ : 0;
  shuffle(start, count / group_);
  // The last group overlaps the one before.
  if (count % group_ != 0) shuffle(start + count - group_, 1);
  if (margin_ == 0) return;
  const std::int64_t rest = is_reversed ? 0 : count;
  copy_blocks(to + rest * columns.to_stride, from + rest * columns.from_stride,
              {plane.rows, {margin_, columns.to_stride, columns.from_stride}, plane.block});
}

}  // namespace tensord
