#include "broker/pools/placement.hpp"

#include <algorithm>

namespace tensord::broker {
namespace {

constexpr std::uint64_t kLargestSmallBuffer = kMiB;
constexpr std::uint64_t kSmallestSlab = 2 * kMiB;
constexpr std::uint64_t kLargestSlab = 64 * kMiB;

}  // namespace

Demand Placement::demand_for(PoolId pool, std::uint64_t length, Uid uid) const {
  const memory::Traits& traits = context_.config(pool).traits;
  // A slab's gaps are given out again, which foreign memory never is.
  const bool small = traits.divisible && !traits.foreign && length <= kLargestSmallBuffer;
  // The upper bound fits in no pool, and keeps the rounding from overflowing.
  const std::uint64_t size =
      round_up(std::clamp<std::uint64_t>(length, 1, kMaxBytes + 1), small ? kAlignment : traits.granule);
  return {pool, uid, length, small, size, round_up(size, traits.granule)};
}

std::optional<Spot> Placement::find_spot(const Demand& demand) const {
  const PoolUsage& usage = context_.usage(demand.pool);
  if (demand.small) {
    if (const auto gap = usage.gaps.find(demand.size)) return Spot{*gap, demand.size};
  }
  const auto empty = usage.empty_segments.lower_bound({demand.size, 0});
  if (empty == usage.empty_segments.end()) return std::nullopt;
  const auto [segment_size, segment] = *empty;
  // A small buffer must not tie up a large segment, unless that was made as a slab.
  if (demand.small &&
      (segment_size <= slab_size(demand.pool) || (context_.segment(segment).fresh && segment_size <= kLargestSlab))) {
    return Spot{{segment, 0}, demand.size};
  }
  if (fits_for_reuse(segment_size, demand.size) && segment_size <= limits_.quota_left(demand.pool, demand.uid)) {
    return Spot{{segment, 0}, segment_size};
  }
  return std::nullopt;
}

std::uint64_t Placement::size_of_new_segment(const Demand& demand) const {
  const std::uint64_t room = segments_.room(demand.pool);
  if (demand.small) return std::min(slab_size(demand.pool), room);
  const std::uint64_t fast = round_up(demand.size, context_.config(demand.pool).traits.fast_granule);
  const bool wastes_little = fast - demand.size <= demand.size / 16;
  return wastes_little && fast <= std::min(room, limits_.quota_left(demand.pool, demand.uid)) ? fast : demand.size;
}

// Slabs grow with the pool's use, so that many small buffers take few descriptors.
std::uint64_t Placement::slab_size(PoolId pool) const {
  const PoolUsage& usage = context_.usage(pool);
  const PoolConfig& config = context_.config(pool);
  const std::uint64_t wanted =
      std::min({usage.reserved / 4, usage.cells.taken() * (kLargestSmallBuffer / 16), config.capacity / 32});
  const std::uint64_t size = std::clamp(round_down(wanted, kSmallestSlab), kSmallestSlab, kLargestSlab);
  return round_up(size, config.traits.granule);
}

}  // namespace tensord::broker
