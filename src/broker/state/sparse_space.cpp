#include "broker/state/sparse_space.hpp"

#include <algorithm>
#include <stdexcept>

namespace tensord::broker {

bool Segment::is_closed() const {
  return tainted || std::ranges::any_of(lockers, [](const auto& locker) { return locker.second; });
}

bool Segment::may_be_locked_whole() const {
  return std::ranges::any_of(lockers, [](const auto& locker) { return !locker.second; });
}

void SparseSpace::sort_ranges_of(SegmentId id, const Segment& segment) {
  FreeRanges& wrong = segment.is_kept() ? gaps : kept_gaps;
  for (const Range& gap : wrong.in_segment(id)) gaps_of(segment).add(gap.place, gap.size);
  wrong.forget_segment(id);
  if (segment.tainted) gaps_of(segment).forget_segment(id);

  holes.forget_segment(id);
  if (!segment.committed || segment.is_closed()) return;
  holes.add({id, 0}, segment.size);
  for (const Range& run : committed.in_segment(id)) holes.remove(run);
  for (const auto& [number, range] : pending) {
    if (range.place.segment == id) holes.remove(range);
  }
}

void SparseSpace::forget(SegmentId id) {
  for (FreeRanges* ranges : {&committed, &gaps, &kept_gaps, &holes}) ranges->forget_segment(id);
  empty.erase(id);
}

std::uint64_t SparseSpace::begin_commit(RangeId id, const Segment& segment, const Range& range) {
  if (range.size == 0 || range.size > segment.size || range.place.offset > segment.size - range.size)
    throw std::out_of_range("the range is outside its segment");
  const std::uint64_t new_bytes = holes.remove(range);
  if (new_bytes + gaps_of(segment).remove(range) != range.size || !pending.emplace(id, range).second)
    throw std::out_of_range("the range is not free");
  committed.remove(range);
  return new_bytes;
}

void SparseSpace::finish_commit(RangeId id, const Segment& segment) {
  const Range range = pending.at(id);
  pending.erase(id);
  committed.add(range.place, range.size);
  if (!segment.tainted) gaps_of(segment).add(range.place, range.size);
}

void SparseSpace::give_back(RangeId id, const Segment& segment, const Range& range) {
  if (id == 0) {
    gaps.take(range.place, range.size);
    committed.remove(range);
  } else if (pending.at(id) == range) {
    pending.erase(id);
  } else {
    throw std::out_of_range("another range is pending");
  }
  if (!segment.is_closed()) holes.add(range.place, range.size);
}

}  // namespace tensord::broker
