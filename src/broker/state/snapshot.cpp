#include "broker/state/snapshot.hpp"

#include <algorithm>

namespace tensord::broker {
namespace {

// A hashed table's entries, each with the field that they are sorted by.
template <class Table, class Field>
auto sorted_by(const Table& table, Field Table::mapped_type::*field) {
  std::vector<std::pair<Field, const typename Table::value_type*>> sorted;
  sorted.reserve(table.size());
  for (const auto& entry : table) sorted.emplace_back(entry.second.*field, &entry);
  std::sort(sorted.begin(), sorted.end(), [](const auto& a, const auto& b) { return a.first < b.first; });
  return sorted;
}

void emit_memory(const State& state, const Emit& emit) {
  for (const auto& [id, segment] : state.segments) {
    emit(SegmentAdded{id, segment.pool, segment.size});
    if (segment.committed) emit(SegmentCommitted{id});
    if (!segment.fresh && segment.buffers == 0) emit(SegmentUsed{id});
  }
  // Slots finds a number quickly only if they are taken in order.
  for (const auto& [cell, entry] : sorted_by(state.buffers, &Buffer::cell)) {
    const auto& [id, buffer] = *entry;
    emit(BufferAdded{id, buffer.place.segment, buffer.place.offset, buffer.size, buffer.length, buffer.charged_to,
                     cell});
  }
  for (const auto& [id, segment] : state.segments) {
    if (segment.tainted) emit(SegmentTainted{id});
  }
}

void emit_clients(const State& state, const Emit& emit) {
  for (const auto& [id, client] : state.clients) {
    emit(ClientAdded{id, client.peer, client.secret, client.lock_token, client.since});
    if (client.last_one_way != 0) emit(NoticeTaken{id, client.last_one_way});
    for (const Hold& hold : client.holds) {
      if (hold.live()) emit(HoldAdded{id, hold.id, hold.part});
      if (!hold.live() && hold.id != 0) emit(SlotUsed{id, hold.id});
    }
    for (const SegmentId segment : client.imports) emit(ImportWatched{id, segment});
    for (const auto& [request, result] : client.answers) emit(AnswerKept{id, request, result});
  }
}

void emit_objects(const State& state, const Emit& emit) {
  // One record for all, whose strings keep their memory: there may be millions.
  Record record = NameSet{};
  // The order of their revisions is about that of their memory, which is much quicker to read than the table's.
  for (const auto& [revision, name] : sorted_by(state.names, &Name::revision)) {
    std::get<NameSet>(record).name = name->first;
    std::get<NameSet>(record).entry = name->second;
    emit(record);
  }
  for (const auto& [name, client] : state.makers) emit(MakerElected{name, client});
  for (const auto& [ticket, entry] : state.tickets) emit(TicketAdded{ticket, entry});
  for (const auto& [sponsor, at] : state.last_claims) emit(TicketsRenewed{sponsor, at});
  for (const auto& [key, value] : state.gradients) emit(GradientSet{key, value});
}

void emit_channels(const ChannelState& channels, const Emit& emit) {
  for (const auto& [id, end] : channels.ends) emit(EndAdded{id, end});
  for (const auto& [id, link] : channels.links) emit(LinkAdded{id, link});
  for (const auto& [takeover, position] : channels.takeovers) emit(LoanPinned{takeover, position});
}

}  // namespace

void snapshot(const State& state, const Emit& emit) {
  emit(CountersRaised{state.last_id, state.last_revision});
  emit_memory(state, emit);
  emit_clients(state, emit);
  emit_objects(state, emit);
  emit_channels(state.channels, emit);
}

}  // namespace tensord::broker
