#include "broker/links/message_counts.hpp"

#include <algorithm>

namespace tensord::broker {

EndCounts MessageCounts::of(EndId end) const {
  const auto gone = of_gone_links_.find(end);
  EndCounts counts = gone != of_gone_links_.end() ? gone->second : EndCounts{};
  for (const LinkId link : values_under(channels_.links_by_end, end)) add(counts, link, channels_.ends.at(end).side);
  counts.dropped += lost_by(end);
  return counts;
}

void MessageCounts::forget(EndId end) {
  of_gone_links_.erase(end);
  lost_.erase(end);
}

void MessageCounts::keep_those_of(LinkId id) {
  for (const Side side : {Side::sender, Side::receiver}) {
    const Party& party = channels_.links.at(id).party(side);
    if (!party.left) add(of_gone_links_[party.end], id, side);
  }
}

void MessageCounts::add(EndCounts& counts, LinkId link, Side side) const {
  const std::optional<shared::Lane> lane = memory_.lane(shared::lane_id(link, Side::sender));
  if (!lane) return;
  if (side == Side::sender) {
    // A sender writes its one total into each of its links.
    counts.messages = std::max(counts.messages, lane->header->offered.load());
  } else {
    counts.messages += lane->header->received.load();
    counts.dropped += lane->header->dropped.load();
  }
}

}  // namespace tensord::broker
