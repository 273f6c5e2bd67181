#include "broker/pools/ranges.hpp"

#include <algorithm>

namespace tensord::broker {
namespace {

constexpr std::size_t kMostRangesAtOnce = 128;
// Smaller gaps stay until their room is needed, because giving them back splits huge pages.
constexpr std::uint64_t kLeastGapToAge = 2 * kMiB;

}  // namespace

RangeId Ranges::add(const Range& range) {
  const RangeId id = context_.next_id();
  context_.commit(RangeAdded{id, range.place.segment, range.place.offset, range.size});
  note_use(context_.segment(range.place.segment).pool);
  return id;
}

void Ranges::committed(RangeId range, SegmentId segment) {
  // It would lengthen a run that has been locked meanwhile.
  if (context_.segment(segment).is_closed()) return failed(range, segment);
  context_.commit(RangeCommitted{range, segment});
}

void Ranges::failed(RangeId range, SegmentId segment) {
  const Segment& found = context_.segment(segment);
  const auto [place, size] = context_.usage(found.pool).sparse.pending.at(range);
  context_.commit(RangeRetired{range, segment, place.offset, size, !found.may_be_locked_whole()});
}

bool Ranges::give_back(PoolId pool, std::uint64_t bytes, std::uint64_t least_gap) {
  const std::uint64_t huge_page = context_.config(pool).traits.fast_granule;
  const std::vector<Range> gaps = context_.usage(pool).sparse.gaps.largest_pages(bytes, kMostRangesAtOnce);
  for (const Range& pages : gaps) {
    if (pages.size < least_gap) return true;
    // From its end, since buffers are cut from its start.
    const std::uint64_t end = pages.end().offset;
    const std::uint64_t start = std::max(round_down(end - std::min(bytes, pages.size), huge_page), pages.place.offset);
    context_.commit(RangeRetired{0, pages.place.segment, start, end - start, true});
    bytes -= std::min(bytes, end - start);
    note_use(pool);
  }
  return bytes == 0 || gaps.size() < kMostRangesAtOnce;
}

void Ranges::note_use(PoolId pool) {
  unused_[pool].least = std::min(unused_[pool].least, context_.usage(pool).sparse.gaps.bytes());
}

void Ranges::begin_aging(PoolId pool) {
  note_use(pool);
  unused_[pool].recent = context_.usage(pool).sparse.gaps.bytes() - unused_[pool].least;
}

bool Ranges::finish_aging(PoolId pool) {
  const FreeRanges& gaps = context_.usage(pool).sparse.gaps;
  const std::uint64_t old = gaps.bytes() - std::min(gaps.bytes(), unused_[pool].recent);
  if (old >= kLeastGapToAge) give_back(pool, old, kLeastGapToAge);
  unused_[pool].least = gaps.bytes();
  const std::vector<Range> largest = gaps.largest_pages(1, 1);
  return !largest.empty() && largest.front().size >= kLeastGapToAge;
}

}  // namespace tensord::broker
