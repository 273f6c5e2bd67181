#include "broker/allocation/pins.hpp"

#include "base/fail.hpp"

namespace tensord::broker {

Outcome Pins::serve(Call& call, const wire::Pin& pin) {
  const Place place = context_.buffer(holds_.hold_of(call, pin.hold).part.buffer).place;
  const Segment& segment = context_.segment(place.segment);
  const Client& client = context_.client(call.client);
  if (!segment.sparse || !client.knows_sparse) return wire::Pinned{0, segment.size};
  if (!segment.lockers.contains(call.client)) {
    // Its holes are lost to the pool, which may then need another segment.
    if (const std::uint64_t limit = *limits_.limits_of(client.peer).descriptors;
        limits_.descriptors_of(call.uid) >= limit)
      refuse_at_limit(call.uid, cat(limit, " descriptors"), "descriptors", "pin less");
    context_.commit(SegmentLocked{place.segment, call.client, true});
  }
  const Range run = context_.usage(segment.pool).sparse.committed.around(place).value_or(Range());
  return wire::Pinned{run.place.offset, run.size};
}

void Pins::end_all_of(ClientId client) {
  const std::set<SegmentId>& locked = context_.client(client).locked_segments;
  while (!locked.empty()) {
    const SegmentId segment = *locked.begin();
    context_.commit(SegmentUnlocked{segment, client});
    context_.waits().wake({Topic::Kind::room, context_.segment(segment).pool});
    segments_.start_aging();
  }
}

}  // namespace tensord::broker
