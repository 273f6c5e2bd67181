#include "broker/state/invariants.hpp"

#include <algorithm>

namespace tensord::broker {
namespace {

bool client_can_go(const State& state, ClientId id) {
  const Client& client = state.clients.at(id);
  const ChannelState& channels = state.channels;
  // A link stays charged to its receiver until it is removed, which may be after the receiver has gone.
  std::uint64_t for_links = 0;
  for (const LaneId lane : channels.lanes_borrowed_by(id)) {
    const Link& link = channels.links.at(shared::link_of(lane));
    if (!link.closed() || !channels.takeovers_in(lane).empty()) return false;
    if (shared::lender_of(lane) == Side::sender) for_links += ChannelState::descriptors_for(link);
  }
  return client.slots.taken() == 0 && client.making.empty() && client.locked_segments.empty() &&
         client.held_bytes.empty() && !state.forks.contains(id) && values_under(channels.ends_by_client, id).empty() &&
         client.channel_descriptors == for_links && (!client.answers.empty() || client.answer_bytes == 0);
}

bool buffer_can_go(const State& state, BufferId id) {
  const Buffer& buffer = state.buffers.at(id);
  const auto gradient = state.gradients.lower_bound({id, 0});
  return buffer.holds.empty() && buffer.daemon_refs == 0 && buffer.evictable_refs == 0 && buffer.writers == 0 &&
         state.channels.takeovers_on(id).empty() && (gradient == state.gradients.end() || gradient->first.first != id);
}

}  // namespace

bool leaves_nothing_behind(const State& state, const Record& record) {
  const ChannelState& channels = state.channels;
  if (const auto* removed = std::get_if<ClientRemoved>(&record)) return client_can_go(state, removed->client);
  if (const auto* freed = std::get_if<BufferFreed>(&record)) return buffer_can_go(state, freed->buffer);
  if (const auto* dropped = std::get_if<HoldDropped>(&record)) {
    return state.clients.at(dropped->client).find_hold(dropped->hold) != nullptr;
  }
  if (const auto* retired = std::get_if<SegmentRetired>(&record)) {
    const Segment& segment = state.segments.at(retired->segment);
    return segment.buffers == 0 && segment.pending_ranges == 0;
  }
  if (const auto* removed = std::get_if<EndRemoved>(&record)) {
    return values_under(channels.links_by_end, removed->end).empty();
  }
  if (const auto* removed = std::get_if<LinkRemoved>(&record)) {
    return channels.links.at(removed->link).closed() && !channels.has_takeovers(removed->link);
  }
  if (const auto* ended = std::get_if<LoanUnpinned>(&record)) return channels.takeovers.contains(ended->pin);
  return true;
}

bool users_are_settled(const State& state) {
  const bool no_channels = state.channels.ends.empty() && state.channels.links.empty();
  for (const auto& [uid, usage] : state.users) {
    if (usage.clients == 0 && (usage.holds | usage.making | usage.answer_bytes | usage.channel_descriptors) != 0) {
      return false;
    }
    if (usage.segments != 0 && state.segments.empty()) return false;
    if (usage.channel_descriptors != 0 && no_channels) return false;
    if ((usage.clients != 0 && state.clients.empty()) || (usage.names != 0 && state.name_count() == 0) ||
        (usage.tickets != 0 && state.tickets.empty())) {
      return false;
    }
  }
  // Gradients and changes are not counted by user.
  return !state.gradients.empty() || !state.disks.changes.empty() ||
         std::ranges::all_of(state.stored_bytes, [&](const auto& entry) {
           const UserUsage usage = state.usage_of(entry.first);
           return usage.names != 0 || usage.tickets != 0;
         });
}

bool pools_are_settled(const State& state) {
  return std::ranges::all_of(state.pools, [&](const PoolUsage& pool) {
    const DiskUsage& disk = pool.disk;
    const bool has_copies = disk.bytes != 0 || !disk.charged.empty() || disk.copies != 0 ||
                            disk.persistent_copies != 0 || !disk.evictable.empty() || !disk.spills.empty();
    if (has_copies && state.disks.copies.empty() && state.disks.changes.empty()) return false;
    if (disk.visit != 0 && !disk.put_meanwhile.empty()) return false;
    if (pool.cells.taken() != 0) return pool.unused + pool.bytes_in_gaps() + pool.length_of_buffers <= pool.reserved;
    return pool.charged.empty() && pool.length_of_buffers == 0 && pool.evictable_refs == 0 &&
           pool.evictable_bytes == 0 && pool.stored_bytes == 0 && pool.gaps.bytes() == 0 &&
           pool.unused + pool.sparse.committed.bytes() == pool.reserved &&
           (pool.reserved == 0 ? pool.empty_segments.empty() : !state.segments.empty());
  });
}

bool indexes_are_settled(const State& state) {
  const auto empty_with = [](const auto& table, const auto&... indexes) {
    return !table.empty() || (indexes.empty() && ...);
  };
  const ChannelState& channels = state.channels;
  return empty_with(state.clients, state.client_by_secret, state.makers, channels.ends) &&
         empty_with(state.names, state.sorted_names, state.name_expiries, state.evictable_names,
                    state.persistent_names) &&
         empty_with(state.disks.copies, state.disks.expiries) &&
         state.disks.only_on_disk <= state.disks.copies.size() &&
         empty_with(state.disks.changes, state.disks.changes_by_name, state.disks.requests) &&
         empty_with(state.tickets, state.ticket_expiries, state.sponsored_tickets, state.last_claims) &&
         empty_with(state.buffers, state.names, state.former_names, state.tickets, state.gradients, channels.takeovers,
                    state.disks.fetches) &&
         empty_with(channels.ends, channels.ends_by_channel, channels.ends_by_client, channels.links_by_end) &&
         empty_with(channels.links, channels.by_lender, channels.takeovers, channels.takeovers_by_buffer) &&
         state.lock_tokens.taken() == state.clients.size() && channels.closed_links <= channels.links.size();
}

}  // namespace tensord::broker
