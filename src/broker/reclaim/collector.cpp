#include "broker/reclaim/collector.hpp"

namespace tensord::broker {

void Collector::free(BufferId id) {
  gradients_.remove_all_of(id);
  const SegmentId segment_id = context_.buffer(id).place.segment;
  context_.commit(BufferFreed{id});

  const Segment& segment = context_.segment(segment_id);
  context_.waits().wake({Topic::Kind::room, segment.pool});
  const bool reusable = !segment.tainted && !context_.config(segment.pool).traits.foreign;
  if (reusable) ++context_.counters().pools[segment.pool].returned;
  if (segment.buffers == 0 && segment.pending_ranges == 0 && !reusable) {
    segments_.retire(segment_id);
  } else {
    segments_.note_free(segment_id);
  }
}

}  // namespace tensord::broker
