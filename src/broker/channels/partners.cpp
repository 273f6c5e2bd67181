#include "broker/channels/partners.hpp"

#include <algorithm>

namespace tensord::broker {

std::vector<EndId> Partners::of(const End& end) const {
  const ChannelState& channels = context_.channels();
  std::vector<EndId> partners = values_under(channels.ends_by_channel, end.channel);
  std::map<std::string, EndId> chosen;
  std::erase_if(partners, [&](EndId id) {
    const End& partner = channels.ends.at(id);
    if (!may_link(end, partner)) return true;
    if (!end.group.empty()) return !partner.terms.streams && has_member(id, end.group);
    if (partner.group.empty() || end.terms.streams) return false;
    if (!chosen.contains(partner.group)) chosen[partner.group] = member_for(end, partner.group);
    return chosen[partner.group] != id;
  });
  return partners;
}

EndId Partners::member_for(const End& sender, const std::string& group) const {
  const ChannelState& channels = context_.channels();
  std::pair<std::size_t, EndId> best{SIZE_MAX, 0};
  for (const EndId id : values_under(channels.ends_by_channel, sender.channel)) {
    if (const End& end = channels.ends.at(id); end.group == group && may_link(sender, end))
      best = std::min(best, {values_under(channels.links_by_end, id).size(), id});
  }
  return best.second;
}

EndId Partners::any_member(const std::string& channel, const std::string& group) const {
  for (const EndId id : values_under(context_.channels().ends_by_channel, channel)) {
    if (context_.channels().ends.at(id).group == group) return id;
  }
  return 0;
}

bool Partners::may_link(const End& one, const End& other) const {
  if (one.side == other.side) return false;
  const auto [sender, receiver] = one.side == Side::sender ? std::pair(&one, &other) : std::pair(&other, &one);
  return access_.may_send_to(context_.peer_of(sender->client), context_.peer_of(receiver->client));
}

bool Partners::has_member(EndId sender, const std::string& group) const {
  const ChannelState& channels = context_.channels();
  return std::ranges::any_of(values_under(channels.links_by_end, sender), [&](LinkId id) {
    const Link& link = channels.links.at(id);
    return !link.closed() && channels.ends.at(link.receiver.end).group == group;
  });
}

}  // namespace tensord::broker
