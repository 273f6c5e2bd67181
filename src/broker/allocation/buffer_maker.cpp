#include "broker/allocation/buffer_maker.hpp"

#include "shared/control.hpp"

namespace tensord::broker {

wire::Grant BufferMaker::make(ClientId client, std::uint64_t length, Spot spot) {
  const Segment& segment = context_.segment(spot.place.segment);
  const bool zeroed = spot.place.offset >= segment.used_up_to && context_.config(segment.pool).traits.zeroed_by_system;
  wire::Grant granted = holds_.grant(client, {make_unheld(context_.peer_of(client).uid, length, spot), true});
  granted.zeroed = zeroed;
  return granted;
}

BufferId BufferMaker::make_unheld(Uid charged_to, std::uint64_t length, Spot spot) {
  const BufferId buffer = context_.next_id();
  const PoolId pool = context_.segment(spot.place.segment).pool;
  reset_cell_later(buffer);
  context_.commit(BufferAdded{buffer, spot.place.segment, spot.place.offset, spot.size, length, charged_to,
                              context_.usage(pool).cells.next()});
  segments_.note_use(pool);
  return buffer;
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
