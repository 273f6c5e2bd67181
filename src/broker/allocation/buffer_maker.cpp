#include "broker/allocation/buffer_maker.hpp"

#include "shared/control.hpp"

namespace tensord::broker {

wire::Grant BufferMaker::make(ClientId client, std::uint64_t length, Spot spot) {
  const Segment& segment = context_.segment(spot.place.segment);
  const bool zeroed = segment.fresh && context_.config(segment.pool).traits.zeroed_by_system;
  const BufferId buffer = context_.next_id();
  reset_cell_later(buffer);
  context_.commit(BufferAdded{buffer, spot.place.segment, spot.place.offset, spot.size, length,
                              context_.peer_of(client).uid, context_.usage(segment.pool).cells.next()});
  wire::Grant granted = holds_.grant(client, {buffer, true});
  granted.zeroed = zeroed;
  return granted;
}

void BufferMaker::publish() {
  const auto& buffers = context_.state().buffers;
  for (const BufferId id : cells_to_reset_) {
    const auto buffer = buffers.find(id);
    if (buffer != buffers.end()) context_.control_cell(buffer->second).reset();
  }
  cells_to_reset_.clear();
}

}  // namespace tensord::broker
