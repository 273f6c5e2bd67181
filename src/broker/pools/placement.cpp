#include "broker/pools/placement.hpp"

#include <algorithm>

namespace tensord::broker {
namespace {

constexpr std::uint64_t kLargestSmallBuffer = kMiB;
constexpr std::uint64_t kSmallestSlab = 2 * kMiB;
constexpr std::uint64_t kLargestSlab = 64 * kMiB;
constexpr std::uint64_t kSmallestSparseSegment = 16 * kMiB;
constexpr std::uint64_t kLargestSparseSegment = kGiB;

}  // namespace

std::optional<Place> find_gap(const PoolUsage& usage, const Demand& demand) {
  std::optional<Place> gap;
  if (!demand.fills_gaps) return gap;
  // Those that cannot go back to the system come first.
  if (demand.small) gap = usage.gaps.find(demand.size);
  if (!gap && demand.sparse) gap = usage.sparse.kept_gaps.find(demand.size, demand.alignment);
  if (!gap && demand.sparse) gap = usage.sparse.gaps.find(demand.size, demand.alignment);
  return gap;
}

Demand Placement::demand_for(PoolId pool, std::uint64_t length, const Call& call) const {
  const memory::Traits& traits = context_.config(pool).traits;
  // A slab's gaps are given out again, which foreign memory never is.
  const bool small = traits.divisible && !traits.foreign && length <= kLargestSmallBuffer;
  // The upper bound fits in no pool, and keeps the rounding from overflowing.
  const std::uint64_t alignment = small ? kAlignment : traits.granule;
  const std::uint64_t size = round_up(std::clamp<std::uint64_t>(length, 1, kMaxBytes + 1), alignment);
  // A client that page-locks memory is likely to do so again, and would close one sparse segment after another.
  const auto suits = [](const Client& client) { return client.knows_sparse && client.locked_segments.empty(); };
  const bool sparse = traits.sparse && !traits.foreign && size <= kLargestSparseSegment / 2 &&
                      (call.client == 0 || suits(context_.client(call.client)));
  // In a pool whose capacity has been lowered, large gaps must go back to the system.
  const bool fills_gaps = small || (sparse && context_.usage(pool).reserved <= context_.config(pool).capacity);
  return {pool, call.uid, length, small, sparse, fills_gaps, alignment, size, round_up(size, traits.granule)};
}

std::optional<Spot> Placement::find_spot(const Demand& demand) const {
  const PoolUsage& usage = context_.usage(demand.pool);
  if (const auto gap = find_gap(usage, demand)) return Spot{*gap, demand.size};
  if (demand.sparse) return std::nullopt;
  const auto empty = usage.empty_segments.lower_bound({demand.size, 0});
  if (empty == usage.empty_segments.end()) return std::nullopt;
  const auto [segment_size, segment] = *empty;
  // A small buffer must not tie up a large segment, unless that was made as a slab.
  if (demand.small && (segment_size <= slab_size(demand.pool) ||
                       (context_.segment(segment).used_up_to == 0 && segment_size <= kLargestSlab))) {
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

std::optional<Range> Placement::find_range(const Demand& demand) const {
  constexpr std::size_t kGapsTried = 8;
  const SparseSpace& space = context_.usage(demand.pool).sparse;
  for (const FreeRanges* gaps : {&space.gaps, &space.kept_gaps}) {
    for (const Range& gap : gaps->largest(demand.small ? 0 : kGapsTried)) {
      if (const std::optional<Range> range = extend_gap(demand, gap)) return range;
    }
  }

  const std::uint64_t room = segments_.room(demand.pool);
  if (room < demand.segment_size) return std::nullopt;
  const memory::Traits& traits = context_.config(demand.pool).traits;
  const std::uint64_t wanted = demand.small ? std::min(slab_size(demand.pool), room) : demand.size;
  std::optional<Place> place = space.holes.find(wanted, traits.fast_granule);
  if (!place) place = space.holes.find(wanted);
  if (!place) place = space.holes.find(demand.segment_size);
  const std::optional<Range> hole = place ? space.holes.around(*place) : std::nullopt;
  if (!place || !hole) return std::nullopt;
  return up_to_huge_page(demand.pool, {*place, std::min(wanted, hole->end().offset - place->offset)}, *place);
}

// A gap that is too small, with as much of the hole behind it as it lacks.
std::optional<Range> Placement::extend_gap(const Demand& demand, const Range& gap) const {
  const std::optional<Range> hole = context_.usage(demand.pool).sparse.holes.around(gap.end());
  const Range range{gap.aligned(demand.alignment).place, demand.size};
  if (!hole || range.end() <= gap.end() || hole->end() < range.end() ||
      range.end().offset - gap.end().offset > segments_.room(demand.pool)) {
    return std::nullopt;
  }
  return up_to_huge_page(demand.pool, range, gap.end());
}

// The range, whose part from `hole` on is to be committed, with the rest of its last huge page if that is little.
Range Placement::up_to_huge_page(PoolId pool, Range range, Place hole) const {
  const std::uint64_t end = range.end().offset;
  const std::uint64_t further = round_up(end, context_.config(pool).traits.fast_granule);
  const Place hole_end = context_.usage(pool).sparse.holes.around(hole).value_or(range).end();
  const bool is_little = further - end < std::max(kSmallestSlab, range.size / 16);
  if (is_little && further <= hole_end.offset && further - hole.offset <= segments_.room(pool))
    range.size += further - end;
  return range;
}

// They grow with the pool's use: a large pool takes few descriptors, and a small one few of its clients' addresses.
std::uint64_t Placement::size_of_sparse_segment(const Demand& demand) const {
  const PoolConfig& config = context_.config(demand.pool);
  const std::uint64_t wanted = std::max(context_.usage(demand.pool).reserved / 2, 4 * demand.size);
  const std::uint64_t size = std::clamp(wanted, kSmallestSparseSegment, kLargestSparseSegment);
  return round_up(std::min(size, config.capacity), config.traits.fast_granule);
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
