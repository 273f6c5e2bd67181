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
  std::uint64_t bytes = context_.usage(pool).reserved;
  for (const auto& [size, segment] : context_.usage(pool).empty_segments) bytes -= size;
  return bytes;
}

bool Segments::can_make_room(PoolId pool, std::uint64_t size) const {
  return room(pool) >= size || reserved_for_buffers(pool) + size <= context_.config(pool).capacity;
}

void Segments::make_room(PoolId pool, std::uint64_t size) {
  assert(can_make_room(pool, size));
  while (room(pool) < size) retire(context_.usage(pool).empty_segments.rbegin()->second);
}

SegmentId Segments::add(PoolId pool, std::uint64_t size, bool is_slab) {
  assert(size <= room(pool));
  const SegmentId segment = context_.next_id();
  if (is_slab) slab_on_its_way_[pool] = segment;
  context_.commit(SegmentAdded{segment, pool, size});
  return segment;
}

void Segments::committed(SegmentId segment) {
  context_.commit(SegmentCommitted{segment});
  forget_slab(segment);
  keep(segment);
  context_.waits().wake({Topic::Kind::segment, segment});
}

void Segments::failed(SegmentId segment, const wire::Failure& failure) {
  forget_slab(segment);
  const PoolId pool = context_.segment(segment).pool;
  // The room that it had reserved may be all that another call lacks. That call learns so only after an interval: woken
  // now, two calls that the system refuses would wake each other without end.
  context_.waits().hasten({Topic::Kind::room, pool}, context_.now() + kRoomRetryInterval);
  context_.commit(SegmentRetired{segment, pool});
  context_.waits().wake_refused({Topic::Kind::segment, segment}, failure);
}

void Segments::forget_slab(SegmentId segment) {
  std::replace(slab_on_its_way_.begin(), slab_on_its_way_.end(), segment, SegmentId{0});
}

void Segments::taint(SegmentId segment) {
  const Segment& found = context_.segment(segment);
  if (found.buffers > 0 && !found.tainted) context_.commit(SegmentTainted{segment});
}

void Segments::keep(SegmentId segment) {
  emptied_since_aging_.insert(segment);
  start_aging();
}

void Segments::retire(SegmentId segment) {
  emptied_since_aging_.erase(segment);
  const PoolId pool = context_.segment(segment).pool;
  context_.waits().wake({Topic::Kind::room, pool});
  // It may be an import whose owner waits to have it back.
  if (context_.segment(segment).tainted) context_.waits().wake({Topic::Kind::returns});
  context_.commit(SegmentRetired{segment, pool});
}

void Segments::retire_empty(PoolId pool) {
  const auto& empty = context_.usage(pool).empty_segments;
  while (!empty.empty()) retire(empty.begin()->second);
}

void Segments::start_aging() {
  next_aging_ = std::min(next_aging_, later_by(context_.now(), context_.settings().linger));
}

void Segments::finish_aging(const std::set<SegmentId>& recent, bool holds_remain) {
  bool again = holds_remain;
  for (const PoolUsage& usage : context_.state().pools) {
    for (const auto& [size, segment] : std::vector(usage.empty_segments.begin(), usage.empty_segments.end())) {
      if (!recent.contains(segment)) retire(segment);
    }
    again = again || !usage.empty_segments.empty();
  }
  next_aging_ = again ? later_by(context_.now(), context_.settings().linger) : kNever;
}

}  // namespace tensord::broker
