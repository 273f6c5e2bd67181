#pragma once

#include <map>

#include "broker/links/link_memory.hpp"
#include "broker/state/channel_state.hpp"

namespace tensord::broker {

struct EndCounts {
  std::uint64_t messages = 0;
  std::uint64_t dropped = 0;
};

// How many messages each end of a channel has sent, received and missed. Clients count them in their links, so this
// keeps the counts of the links that have gone. A restart loses those.
class MessageCounts {
 public:
  MessageCounts(const ChannelState& channels, const LinkMemory& memory) : channels_(channels), memory_(memory) {}

  [[nodiscard]] EndCounts of(EndId end) const;
  // Comes before the link's memory is detached.
  void keep_those_of(LinkId id);
  void forget(EndId end);

  // The messages that a member's group has lost with another member, or with a sender. They count as its drops.
  void count_lost(EndId member, std::uint64_t messages) { lost_[member] += messages; }
  [[nodiscard]] std::uint64_t lost_by(EndId member) const { return lost_.contains(member) ? lost_.at(member) : 0; }

 private:
  void add(EndCounts& counts, LinkId link, Side side) const;

  const ChannelState& channels_;
  const LinkMemory& memory_;
  std::map<EndId, EndCounts> of_gone_links_;
  std::map<EndId, std::uint64_t> lost_;
};

}  // namespace tensord::broker
