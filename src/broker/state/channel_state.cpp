#include "broker/state/channel_state.hpp"

namespace tensord::broker {

void ChannelState::apply(const EndAdded& added) {
  ends[added.end] = added.entry;
  if (!added.entry.group.empty()) ++members;
  ends_by_channel.emplace(added.entry.channel, added.end);
  ends_by_client.emplace(added.entry.client, added.end);
}

void ChannelState::apply(const EndRemoved& removed) {
  const End& end = ends.at(removed.end);
  if (!end.group.empty()) --members;
  ends_by_channel.erase({end.channel, removed.end});
  ends_by_client.erase({end.client, removed.end});
  ends.erase(removed.end);
}

void ChannelState::apply(const LinkAdded& added) {
  links[added.link] = added.entry;
  if (added.entry.closed()) ++closed_links;
  for (const Side side : {Side::sender, Side::receiver}) {
    const Party& party = added.entry.party(side);
    by_lender.emplace(party.client, shared::lane_id(added.link, side));
    if (party.left) continue;
    links_by_end.emplace(party.end, added.link);
    ends.at(party.end).ever_linked = true;
  }
}

void ChannelState::apply(const LinkLeft& left) {
  Link& link = links.at(left.link);
  Party& party = left.side == Side::sender ? link.sender : link.receiver;
  if (!link.closed()) ++closed_links;
  party.left = true;
  links_by_end.erase({party.end, left.link});
}

void ChannelState::apply(const LinkRemoved& removed) {
  for (const Side side : {Side::sender, Side::receiver}) {
    const Party& party = links.at(removed.link).party(side);
    by_lender.erase({party.client, shared::lane_id(removed.link, side)});
    links_by_end.erase({party.end, removed.link});
  }
  if (links.at(removed.link).closed()) --closed_links;
  links.erase(removed.link);
}

bool ChannelState::apply(const LoanPinned& pinned) {
  takeovers[pinned.pin] = pinned.position;
  return takeovers_by_buffer.emplace(pinned.pin.buffer, pinned.pin).second;
}

void ChannelState::apply(const LoanUnpinned& unpinned) {
  takeovers.erase(unpinned.pin);
  takeovers_by_buffer.erase({unpinned.pin.buffer, unpinned.pin});
}

std::vector<LaneId> ChannelState::lanes_borrowed_by(std::uint64_t client) const {
  std::vector<LaneId> lanes = lanes_lent_by(client);
  for (LaneId& lane : lanes) lane = reverse(lane);
  return lanes;
}

std::vector<std::pair<Takeover, std::uint64_t>> ChannelState::takeovers_in(LaneId lane) const {
  return {takeovers.lower_bound({lane}), takeovers.lower_bound({lane + 1})};
}

bool ChannelState::has_takeovers(LinkId link) const {
  const auto first = takeovers.lower_bound({shared::lane_id(link, Side::sender)});
  return first != takeovers.end() && shared::link_of(first->first.lane) == link;
}

}  // namespace tensord::broker
