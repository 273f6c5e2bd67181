#include "broker/reclaim/shortfall.hpp"

namespace tensord::broker {

Shortfall::Shortfall(const State& state, const Lack& lack)
    : state_(state), lack_(lack), oldest_bytes_left_(lack.gap ? std::min(lack.gap->size, lack.room) : lack.room) {}

bool Shortfall::eases_quota(const Buffer& buffer) const {
  return lack_.quota > 0 && buffer.pool == lack_.pool && buffer.charged_to == lack_.uid;
}

bool Shortfall::eases_own_segments(const Buffer& buffer) const {
  if (lack_.own_segments == 0) return false;
  const Segment& segment = state_.segments.at(buffer.place.segment);
  return segment.sparse ? segment.maker == lack_.uid : buffer.charged_to == lack_.uid && buffer.size == segment.size;
}

bool Shortfall::eases_anyones(const Buffer& buffer) const {
  return lack_.segments > 0 || (lack_.room > 0 && buffer.pool == lack_.pool);
}

bool Shortfall::eased_by(const Buffer& buffer, Uid owner) const {
  return eases_anyones(buffer) || (owner == lack_.uid && (eases_quota(buffer) || eases_own_segments(buffer)));
}

void Shortfall::free(BufferId id) {
  const Buffer& buffer = state_.buffers.at(id);
  if (eases_quota(buffer)) {
    lack_.quota = excess(lack_.quota, buffer.size);
    needed_.insert(id);
  }
  const Segment& segment = state_.segments.at(buffer.place.segment);
  const bool is_own = eases_own_segments(buffer);
  if (!is_own && !eases_anyones(buffer)) return;
  const bool in_pool = buffer.pool == lack_.pool;
  if (in_pool && oldest_bytes_left_ > 0) {
    oldest_bytes_left_ = excess(oldest_bytes_left_, buffer.size);
    needed_.insert(id);
  }

  const bool empties = ++freed_in_[buffer.place.segment] == segment.buffers && segment.pending_ranges == 0;
  if (in_pool && !segment.tainted && (segment.sparse || !empties)) widen_gap(buffer, segment);
  if (is_own && empties && lack_.own_segments != 0) {
    --lack_.own_segments;
    emptied_.insert(buffer.place.segment);
    if (!segment.sparse) needed_.insert(id);
  }
  if (!empties || fitting_gap_) return;
  const bool gives_pages = segment.sparse && !segment.is_kept() && !segment.tainted;
  if (in_pool && !gives_pages) lack_.room = excess(lack_.room, segment.sparse ? segment.reserved : segment.size);
  lack_.segments = excess(lack_.segments, 1);
  emptied_.insert(buffer.place.segment);
}

void Shortfall::widen_gap(const Buffer& buffer, const Segment& segment) {
  const bool gives_pages = segment.sparse && !segment.is_kept() && lack_.room > 0;
  const bool takes_demand = lack_.gap && (segment.sparse ? lack_.gap->sparse : lack_.gap->small);
  const Range range{buffer.place, buffer.size};
  if ((!gives_pages && !takes_demand) || gaps_.overlaps(range)) return;

  const PoolUsage& usage = state_.pools[buffer.pool];
  const FreeRanges& present = segment.sparse ? usage.sparse.gaps_of(segment) : usage.gaps;
  std::uint64_t pages_before = gaps_.bytes_in_whole_pages();
  for (const Place beside : {Place{range.place.segment, range.place.offset - 1}, range.end()}) {
    const std::optional<Range> gap = present.around(beside);
    if (!gap || gaps_.overlaps(*gap)) continue;
    gaps_.add(gap->place, gap->size);
    pages_before += gap->whole_pages().size;
  }
  gaps_.add(range.place, range.size);

  const Range merged = gaps_.around(range.place).value_or(range);
  if (takes_demand && merged.aligned(lack_.gap->alignment).size >= lack_.gap->size) {
    // The buffer alone may do.
    const Range own = range.aligned(lack_.gap->alignment);
    fitting_gap_ = {(own.size >= lack_.gap->size ? own : merged.aligned(lack_.gap->alignment)).place, lack_.gap->size};
    lack_.room = lack_.segments = lack_.own_segments = 0;
  } else if (gives_pages) {
    lack_.room = excess(lack_.room, gaps_.bytes_in_whole_pages() - pages_before);
    takes_pages_ = true;
  }
}

bool Shortfall::needs(BufferId id) const {
  const Buffer& buffer = state_.buffers.at(id);
  const Range range{buffer.place, buffer.size};
  if (needed_.contains(id)) return true;
  if (fitting_gap_) return fitting_gap_->overlaps(range);
  if (emptied_.contains(buffer.place.segment)) return true;
  const Segment& segment = state_.segments.at(buffer.place.segment);
  if (!takes_pages_ || !segment.sparse || segment.is_kept()) return false;
  const Range pages = gaps_.around(range.place).value_or(Range()).whole_pages();
  return pages.size != 0 && pages.overlaps(range);
}

}  // namespace tensord::broker
