#pragma once

#include <map>
#include <set>
#include <vector>

#include "broker/state/channel_records.hpp"

namespace tensord::broker {

// The second halves of the pairs that start with `key`. It is a copy, so the set may change while it is used.
template <class Key, class Value>
std::vector<Value> values_under(const std::set<std::pair<Key, Value>>& pairs, const Key& key) {
  std::vector<Value> values;
  for (auto at = pairs.lower_bound({key, {}}); at != pairs.end() && at->first == key; ++at)
    values.push_back(at->second);
  return values;
}

// The channels' part of State.
struct ChannelState {
  void apply(const EndAdded& added);
  void apply(const EndRemoved& removed);
  void apply(const LinkAdded& added);
  void apply(const LinkLeft& left);
  void apply(const LinkRemoved& removed);
  // Returns whether the takeover is new.
  bool apply(const LoanPinned& pinned);
  void apply(const LoanUnpinned& unpinned);

  [[nodiscard]] const Party& lender(LaneId lane) const {
    return links.at(shared::link_of(lane)).party(shared::lender_of(lane));
  }
  [[nodiscard]] const Party& borrower(LaneId lane) const { return lender(reverse(lane)); }
  [[nodiscard]] bool is_closed(LaneId lane) const { return links.at(shared::link_of(lane)).closed(); }
  [[nodiscard]] std::vector<LaneId> lanes_lent_by(std::uint64_t client) const {
    return values_under(by_lender, client);
  }
  [[nodiscard]] std::vector<LaneId> lanes_borrowed_by(std::uint64_t client) const;
  // With their positions.
  [[nodiscard]] std::vector<std::pair<Takeover, std::uint64_t>> takeovers_in(LaneId lane) const;
  [[nodiscard]] std::vector<Takeover> takeovers_on(std::uint64_t buffer) const {
    return values_under(takeovers_by_buffer, buffer);
  }
  [[nodiscard]] bool has_takeovers(LinkId link) const;
  // What the daemon keeps open for them: a socket pair for each, each link's memory and each member's load. A closed
  // link has no sockets.
  static constexpr std::uint64_t kSocketsOfLink = 2;
  static constexpr std::uint64_t kSocketsOfEnd = 2;
  static constexpr std::uint64_t kDescriptorsOfLink = 1 + kSocketsOfLink;
  static std::uint64_t descriptors_for(const End& end) { return kSocketsOfEnd + (end.group.empty() ? 0 : 1); }
  static std::uint64_t descriptors_for(const Link& link) { return link.closed() ? 1 : kDescriptorsOfLink; }
  [[nodiscard]] std::uint64_t descriptors() const {
    return kSocketsOfEnd * ends.size() + members + kDescriptorsOfLink * links.size() - kSocketsOfLink * closed_links;
  }
  static constexpr LaneId reverse(LaneId lane) { return lane ^ 1; }

  bool operator==(const ChannelState&) const = default;

  std::map<EndId, End> ends;
  std::map<LinkId, Link> links;
  std::map<Takeover, std::uint64_t> takeovers;  // With the positions of their messages.

  std::uint64_t members = 0;
  std::uint64_t closed_links = 0;
  std::set<std::pair<std::string, EndId>> ends_by_channel;
  std::set<std::pair<std::uint64_t, EndId>> ends_by_client;
  std::set<std::pair<EndId, LinkId>> links_by_end;
  std::set<std::pair<std::uint64_t, LaneId>> by_lender;
  std::set<std::pair<std::uint64_t, Takeover>> takeovers_by_buffer;
};

}  // namespace tensord::broker
