#include "broker/pools/segments.hpp"

#include <algorithm>
#include <cassert>

namespace tensord::broker {

std::uint64_t Segments::room(PoolId pool) const {
  // The capacity may have been lowered.
  const PoolConfig& config = context_.config(pool);
  return round_down(config.capacity - std::min(config.capacity, context_.usage(pool).reserved), config.traits.granule);
}

std::uint64_t Segments::reserved_for_buffers(PoolId pool) const {
  const PoolUsage& usage = context_.usage(pool);
  std::uint64_t bytes = usage.reserved - usage.sparse.gaps.bytes_in_whole_pages();
  for (const auto& [size, segment] : usage.empty_segments) bytes -= size;
  for (const SegmentId id : usage.sparse.empty) {
    if (const Segment& segment = context_.segment(id); segment.is_kept()) bytes -= segment.reserved;
  }
  return bytes;
}

bool Segments::can_make_room(PoolId pool, std::uint64_t size) const {
  return room(pool) >= size || reserved_for_buffers(pool) + size <= context_.config(pool).capacity;
}

bool Segments::make_room(PoolId pool, std::uint64_t size) {
  assert(can_make_room(pool, size));
  const PoolUsage& usage = context_.usage(pool);
  while (room(pool) < size && !usage.empty_segments.empty()) retire(usage.empty_segments.rbegin()->second);
  if (room(pool) >= size) return true;
  if (!ranges_.give_back(pool, usage.reserved + size - context_.config(pool).capacity)) return false;
  context_.waits().wake({Topic::Kind::room, pool});
  for (const SegmentId segment : empty_in(pool)) {
    if (room(pool) < size) retire(segment);
  }
  return true;
}

bool Segments::retire_unused(PoolId pool) {
  for (const SegmentId segment : empty_in(pool)) retire(segment);
  return ranges_.give_back(pool, UINT64_MAX);
}

std::vector<SegmentId> Segments::empty_in(PoolId pool) const {
  const PoolUsage& usage = context_.usage(pool);
  std::vector<SegmentId> empty(usage.sparse.empty.begin(), usage.sparse.empty.end());
  for (const auto& [size, segment] : usage.empty_segments) empty.push_back(segment);
  return empty;
}

std::size_t Segments::count_empty() const {
  std::size_t count = 0;
  for (const PoolUsage& usage : context_.state().pools)
    count += usage.empty_segments.size() + usage.sparse.empty.size();
  return count;
}

void Segments::retire_one_empty() {
  for (const PoolUsage& usage : context_.state().pools) {
    if (!usage.empty_segments.empty()) return retire(usage.empty_segments.begin()->second);
    if (!usage.sparse.empty.empty()) return retire(*usage.sparse.empty.begin());
  }
}

void Segments::retire_empty_of(Uid maker) {
  for (const PoolUsage& usage : context_.state().pools) {
    for (const SegmentId segment : std::set(usage.sparse.empty)) {
      if (context_.segment(segment).maker == maker) retire(segment);
    }
  }
}

SegmentId Segments::add(PoolId pool, std::uint64_t size, bool for_many) {
  assert(size <= room(pool));
  const SegmentId segment = context_.next_id();
  if (for_many) shared_on_its_way_[pool] = segment;
  context_.commit(SegmentAdded{segment, pool, size});
  return segment;
}

SegmentId Segments::add_sparse(PoolId pool, std::uint64_t size, std::optional<Uid> maker) {
  const SegmentId segment = context_.next_id();
  shared_on_its_way_[pool] = segment;
  context_.commit(SegmentAdded{segment, pool, size, true, maker});
  return segment;
}

RangeId Segments::add_range(const Range& range, bool for_many) {
  const PoolId pool = context_.segment(range.place.segment).pool;
  const RangeId id = ranges_.add(range);
  assert(context_.usage(pool).reserved <= context_.config(pool).capacity);
  if (for_many) shared_on_its_way_[pool] = id;
  return id;
}

void Segments::committed(SegmentId segment, RangeId range) {
  if (range != 0) {
    ranges_.committed(range, segment);
  } else {
    context_.commit(SegmentCommitted{segment});
  }
  const std::uint64_t id = range != 0 ? range : segment;
  forget_on_its_way(id);
  context_.waits().wake({Topic::Kind::segment, id});
  note_free(segment);
}

void Segments::failed(SegmentId segment, RangeId range, const wire::Failure& failure) {
  const std::uint64_t id = range != 0 ? range : segment;
  forget_on_its_way(id);
  const PoolId pool = context_.segment(segment).pool;
  // The room that it had reserved may be all that another call lacks. That call learns so only after an interval: woken
  // now, two calls that the system refuses would wake each other without end.
  context_.waits().hasten({Topic::Kind::room, pool}, context_.now() + kRoomRetryInterval);
  if (range != 0) ranges_.failed(range, segment);
  const Segment& left = context_.segment(segment);
  if (left.buffers == 0 && left.reserved == 0) {
    emptied_since_aging_.erase(segment);
    context_.commit(SegmentRetired{segment, pool});
  } else {
    note_free(segment);
  }
  context_.waits().wake_refused({Topic::Kind::segment, id}, failure);
}

void Segments::forget_on_its_way(std::uint64_t id) {
  std::replace(shared_on_its_way_.begin(), shared_on_its_way_.end(), id, std::uint64_t{0});
}

void Segments::taint(SegmentId segment) {
  const Segment& found = context_.segment(segment);
  if (found.buffers > 0 && !found.tainted) context_.commit(SegmentTainted{segment});
}

void Segments::note_use(PoolId pool) {
  ranges_.note_use(pool);
  // Its client may cache the buffer.
  start_aging();
}

void Segments::note_free(SegmentId id) {
  const Segment& segment = context_.segment(id);
  const bool is_empty = segment.buffers == 0 && segment.pending_ranges == 0;
  if (is_empty && segment.tainted) return retire(id);
  if (is_empty) emptied_since_aging_.insert(id);
  if (is_empty || segment.sparse) start_aging();
}

void Segments::retire(SegmentId segment) {
  emptied_since_aging_.erase(segment);
  const PoolId pool = context_.segment(segment).pool;
  context_.waits().wake({Topic::Kind::room, pool});
  // It may be an import whose owner waits to have it back.
  if (context_.segment(segment).tainted) context_.waits().wake({Topic::Kind::returns});
  context_.commit(SegmentRetired{segment, pool});
  ranges_.note_use(pool);
}

void Segments::start_aging() {
  ++agings_asked_for_;
  next_aging_ = std::min(next_aging_, later_by(context_.now(), context_.settings().linger));
}

std::set<SegmentId> Segments::begin_aging() {
  for (PoolId pool = 0; pool < context_.pool_count(); ++pool) ranges_.begin_aging(pool);
  return std::exchange(emptied_since_aging_, {});
}

void Segments::finish_aging(const std::set<SegmentId>& recent, bool holds_remain) {
  bool again = holds_remain;
  for (PoolId pool = 0; pool < context_.pool_count(); ++pool) {
    for (const SegmentId segment : empty_in(pool)) {
      if (!recent.contains(segment)) retire(segment);
    }
    again = ranges_.finish_aging(pool) || again;
  }
  next_aging_ = again || count_empty() != 0 ? later_by(context_.now(), context_.settings().linger) : kNever;
}

}  // namespace tensord::broker
