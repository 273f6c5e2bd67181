#include "broker/state/memory_applier.hpp"

#include <algorithm>

namespace tensord::broker {

void MemoryApplier::operator()(const SegmentAdded& added) {
  state_.last_id = std::max(state_.last_id, added.segment);
  PoolUsage& pool = state_.pools.at(added.pool);
  state_.segments[added.segment] = {
      .pool = added.pool, .size = added.size, .sparse = added.sparse, .maker = added.maker};
  if (added.maker) tally(*added.maker, &UserUsage::segments, 1, +1);
  if (added.sparse) return;
  pool.reserved += added.size;
  pool.unused += added.size;
}

void MemoryApplier::operator()(const SegmentCommitted& committed) {
  Segment& segment = state_.segments.at(committed.segment);
  PoolUsage& pool = state_.pools[segment.pool];
  segment.committed = true;
  if (segment.sparse) {
    pool.sparse.sort_ranges_of(committed.segment, segment);
    note_whether_empty(committed.segment, segment);
  } else {
    pool.empty_segments.emplace(segment.size, committed.segment);
  }
}

void MemoryApplier::operator()(const SegmentUsed& used) {
  Segment& segment = state_.segments.at(used.segment);
  segment.used_up_to = std::min(used.up_to, segment.size);
}

void MemoryApplier::operator()(const SegmentTainted& tainted) {
  Segment& segment = state_.segments.at(tainted.segment);
  PoolUsage& pool = state_.pools[segment.pool];
  segment.tainted = true;
  pool.gaps.forget_segment(tainted.segment);
  if (segment.sparse) pool.sparse.sort_ranges_of(tainted.segment, segment);
}

void MemoryApplier::operator()(const SegmentRetired& retired) {
  const Segment& segment = state_.segments.at(retired.segment);
  PoolUsage& pool = state_.pools[segment.pool];
  change(pool.reserved, segment.sparse ? segment.reserved : segment.size, -1);
  if (!segment.sparse) change(pool.unused, segment.size, -1);
  pool.empty_segments.erase({segment.size, retired.segment});
  pool.sparse.forget(retired.segment);
  if (segment.maker) tally(*segment.maker, &UserUsage::segments, 1, -1);
  for (const auto& locker : segment.lockers) count_lock(retired.segment, locker.first, -1);
  state_.segments.erase(retired.segment);
}

void MemoryApplier::operator()(const SegmentLocked& locked) {
  Segment& segment = sparse_segment(locked.segment);
  if (!segment.lockers.contains(locked.client)) count_lock(locked.segment, locked.client, +1);
  segment.lockers[locked.client] = locked.exactly;
  state_.pools[segment.pool].sparse.sort_ranges_of(locked.segment, segment);
}

void MemoryApplier::operator()(const SegmentUnlocked& unlocked) {
  Segment& segment = sparse_segment(unlocked.segment);
  if (segment.lockers.erase(unlocked.client) != 0) count_lock(unlocked.segment, unlocked.client, -1);
  state_.pools[segment.pool].sparse.sort_ranges_of(unlocked.segment, segment);
}

void MemoryApplier::operator()(const RangeAdded& added) {
  state_.last_id = std::max(state_.last_id, added.range);
  Segment& segment = sparse_segment(added.segment);
  PoolUsage& pool = state_.pools[segment.pool];
  const std::uint64_t bytes =
      pool.sparse.begin_commit(added.range, segment, {{added.segment, added.offset}, added.size});
  segment.reserved += bytes;
  pool.reserved += bytes;
  pool.unused += added.size;
  ++segment.pending_ranges;
  note_whether_empty(added.segment, segment);
  if (added.range == 0) (*this)(RangeCommitted{0, added.segment});
}

void MemoryApplier::operator()(const RangeCommitted& committed) {
  Segment& segment = sparse_segment(committed.segment);
  PoolUsage& pool = state_.pools[segment.pool];
  change(pool.unused, pool.sparse.pending.at(committed.range).size, -1);
  pool.sparse.finish_commit(committed.range, segment);
  change(segment.pending_ranges, 1, -1);
  note_whether_empty(committed.segment, segment);
}

void MemoryApplier::operator()(const RangeRetired& retired) {
  Segment& segment = sparse_segment(retired.segment);
  PoolUsage& pool = state_.pools[segment.pool];
  pool.sparse.give_back(retired.range, segment, {{retired.segment, retired.offset}, retired.size});
  change(segment.reserved, retired.size, -1);
  change(pool.reserved, retired.size, -1);
  if (retired.range == 0) return;
  change(pool.unused, retired.size, -1);
  change(segment.pending_ranges, 1, -1);
  note_whether_empty(retired.segment, segment);
}

void MemoryApplier::operator()(const BufferAdded& added) {
  state_.last_id = std::max(state_.last_id, added.buffer);
  Segment& segment = state_.segments.at(added.segment);
  PoolUsage& pool = state_.pools[segment.pool];
  const Place place{added.segment, added.offset};
  if (segment.buffers++ == 0 && !segment.sparse) {
    segment.used_up_to = segment.size;
    pool.empty_segments.erase({segment.size, added.segment});
    change(pool.unused, segment.size, -1);
    pool.gaps.add({added.segment, 0}, segment.size);
  }
  (segment.sparse ? pool.sparse.gaps_of(segment) : pool.gaps).take(place, added.size);
  segment.used_up_to = std::max(segment.used_up_to, added.offset + added.size);
  if (segment.sparse && segment.buffers == 1) note_whether_empty(added.segment, segment);
  pool.length_of_buffers += added.length;
  pool.cells.take(added.cell);
  Buffer& buffer = state_.buffers.insert(added.buffer).first;
  buffer = {.place = place,
            .size = added.size,
            .length = added.length,
            .pool = segment.pool,
            .charged_to = added.charged_to,
            .cell = added.cell};
  charge(buffer, segment, +1);
}

void MemoryApplier::operator()(const LengthChanged& changed) {
  Buffer& buffer = state_.buffers.at(changed.buffer);
  state_.pools[buffer.pool].length_of_buffers += changed.length - buffer.length;
  buffer.length = changed.length;
}

void MemoryApplier::operator()(const BufferRecharged& recharged) {
  Buffer& buffer = state_.buffers.at(recharged.buffer);
  const Segment& segment = state_.segments.at(buffer.place.segment);
  charge(buffer, segment, -1);
  buffer.charged_to = recharged.charged_to;
  charge(buffer, segment, +1);
}

void MemoryApplier::operator()(const BufferFreed& freed) {
  const Buffer& buffer = state_.buffers.at(freed.buffer);
  Segment& segment = state_.segments.at(buffer.place.segment);
  PoolUsage& pool = state_.pools[buffer.pool];
  if (change(segment.buffers, 1, -1) == 0 && !segment.sparse) {
    pool.gaps.forget_segment(buffer.place.segment);
    pool.empty_segments.emplace(segment.size, buffer.place.segment);
    pool.unused += segment.size;
  } else if (!segment.tainted) {
    (segment.sparse ? pool.sparse.gaps_of(segment) : pool.gaps).add(buffer.place, buffer.size);
  }
  if (segment.sparse && segment.buffers == 0) note_whether_empty(buffer.place.segment, segment);
  change(pool.length_of_buffers, buffer.length, -1);
  pool.cells.give_back(buffer.cell);
  charge(buffer, segment, -1);
  state_.buffers.erase(freed.buffer);
  if (!state_.former_names.empty()) state_.former_names.erase(freed.buffer);
}

void MemoryApplier::operator()(const FormerNameSet& set) {
  if (!state_.buffers.contains(set.buffer)) throw std::out_of_range("there is no such buffer");
  if (set.entry.revision == 0) {
    state_.former_names.erase(set.buffer);
  } else {
    state_.former_names[set.buffer] = set.entry;
  }
}

Segment& MemoryApplier::sparse_segment(SegmentId id) {
  Segment& segment = state_.segments.at(id);
  if (!segment.sparse) throw std::out_of_range("the segment is not sparse");
  return segment;
}

void MemoryApplier::note_whether_empty(SegmentId id, const Segment& segment) {
  std::set<SegmentId>& empty = state_.pools[segment.pool].sparse.empty;
  if (segment.buffers == 0 && segment.pending_ranges == 0) {
    empty.insert(id);
  } else {
    empty.erase(id);
  }
}

// A client without the feature only may have a lock, and cannot be refused one, so it is not charged.
void MemoryApplier::count_lock(SegmentId id, ClientId client, int sign) {
  Client& locker = state_.clients.at(client);
  if (sign > 0) locker.locked_segments.insert(id);
  if (sign < 0) locker.locked_segments.erase(id);
  if (locker.knows_sparse) tally(locker.peer.uid, &UserUsage::segments, 1, sign);
}

void MemoryApplier::charge(const Buffer& buffer, const Segment& segment, int sign) {
  add_to(state_.pools[buffer.pool].charged, buffer.charged_to, buffer.size, sign);
  if (!segment.sparse && buffer.size == segment.size) tally(buffer.charged_to, &UserUsage::segments, 1, sign);
}

}  // namespace tensord::broker
