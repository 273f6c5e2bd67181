#pragma once

#include "broker/state/free_ranges.hpp"
#include "broker/state/records.hpp"

namespace tensord::broker {

// A dense segment is committed and retired whole. While it has buffers it is either one large buffer or a slab of small
// ones, and an empty one can become either. A sparse segment takes buffers of any size, and is committed and given back
// a range at a time.
struct Segment {
  PoolId pool = 0;
  std::uint64_t size = 0;
  std::uint64_t buffers = 0;
  bool committed = false;  // For a sparse one: it has been made.
  bool tainted = false;
  bool sparse = false;
  // No buffer has lain beyond this, so the rest is still zeros. A dense one counts as used whole.
  std::uint64_t used_up_to = 0;

  // The rest is for sparse ones.
  std::optional<Uid> maker;  // The user whose limit on descriptors it counts against.
  std::uint64_t reserved = 0;
  std::uint32_t pending_ranges = 0;
  // The clients that may have page-locked it, so that a device would go on using pages that were given back. Each is
  // marked true if it has locked only what was committed, and false if it may lock all of the segment.
  std::map<ClientId, bool> lockers;

  // Whether its gaps must stay committed.
  [[nodiscard]] bool is_kept() const { return !lockers.empty(); }
  // Whether its holes must stay holes. A buffer could otherwise come to lie partly inside a lock.
  [[nodiscard]] bool is_closed() const;
  [[nodiscard]] bool may_be_locked_whole() const;
  bool operator==(const Segment&) const = default;
};

// What has become of each byte of a pool's sparse segments. Only the State changes it. A method throws
// std::out_of_range for a range that is not what it should be.
struct SparseSpace {
  // Follows any change of whether the segment is made, tainted, kept or closed.
  void sort_ranges_of(SegmentId id, const Segment& segment);
  void forget(SegmentId id);

  // Gaps and holes become a pending range. Returns how many bytes were holes.
  std::uint64_t begin_commit(RangeId id, const Segment& segment, const Range& range);
  void finish_commit(RangeId id, const Segment& segment);
  // A pending range, or for an id of 0 a part of a gap, becomes a hole.
  void give_back(RangeId id, const Segment& segment, const Range& range);

  FreeRanges& gaps_of(const Segment& segment) { return segment.is_kept() ? kept_gaps : gaps; }
  [[nodiscard]] const FreeRanges& gaps_of(const Segment& segment) const { return segment.is_kept() ? kept_gaps : gaps; }
  bool operator==(const SparseSpace&) const = default;

  FreeRanges committed;
  // What is committed and has no buffer: that which can go back to the system, and that of kept segments.
  FreeRanges gaps;
  FreeRanges kept_gaps;
  // What can be committed.
  FreeRanges holes;
  // What is being committed.
  std::map<RangeId, Range> pending;
  // The segments that have been made, and have neither a buffer nor a pending range.
  std::set<SegmentId> empty;
};

}  // namespace tensord::broker
