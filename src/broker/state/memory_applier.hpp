#pragma once

#include "broker/state/tally.hpp"

namespace tensord::broker {

// Applies the records about segments, their ranges and their buffers, for State::apply().
class MemoryApplier : Tally {
 public:
  using Tally::Tally;

  void operator()(const SegmentAdded& added);
  void operator()(const SegmentCommitted& committed);
  void operator()(const SegmentUsed& used);
  void operator()(const SegmentTainted& tainted);
  void operator()(const SegmentRetired& retired);
  void operator()(const SegmentLocked& locked);
  void operator()(const SegmentUnlocked& unlocked);

  void operator()(const RangeAdded& added);
  void operator()(const RangeCommitted& committed);
  void operator()(const RangeRetired& retired);

  void operator()(const BufferAdded& added);
  void operator()(const LengthChanged& changed);
  void operator()(const BufferRecharged& recharged);
  void operator()(const BufferFreed& freed);
  void operator()(const FormerNameSet& set);

 private:
  Segment& sparse_segment(SegmentId id);
  void note_whether_empty(SegmentId id, const Segment& segment);
  void count_lock(SegmentId id, ClientId client, int sign);
  void charge(const Buffer& buffer, const Segment& segment, int sign);
};

}  // namespace tensord::broker
