// What each end of a channel has sent, received and missed.

#include <algorithm>

#include "broker/broker.hpp"

namespace tensord::broker {

void Broker::add_counts(EndCounts& counts, LinkId link, Side side) const {
  const std::optional<shared::Lane> lane = lane_of(shared::lane_id(link, Side::sender));
  if (!lane) return;
  if (side == Side::sender) {
    counts.messages = std::max(counts.messages, lane->header->offered.load());
  } else {
    counts.messages += lane->header->received.load();
    counts.dropped += lane->header->dropped.load();
  }
}

Broker::Outcome Broker::serve(Call& call, const wire::ListChannels& /*list*/) {
  return channels_seen_by(peer_of(call.client));
}

wire::Channels Broker::channels_seen_by(const Peer& asker) {
  wire::Channels channels;
  for (const auto& [channel, id] : state_.channels.ends_by_channel) {
    const End& end = state_.channels.ends.at(id);
    const Peer& peer = peer_of(end.client);
    const bool receiver = end.side == Side::receiver;
    const bool own = trusted(asker) || asker.uid == peer.uid;
    const std::optional<PoolId> owner = pool_with_prefix_of(channel);
    const bool could_link = (receiver ? may_send_to(asker, peer) : may_send_to(peer, asker)) &&
                            (!owner || may(asker, receiver ? Right::write : Right::read, *owner));
    if (!own && !could_link) continue;

    const auto gone = counts_of_gone_links_.find(id);
    EndCounts counts = gone != counts_of_gone_links_.end() ? gone->second : EndCounts{};
    wire::EndRecord record{
        channel,          id,       own ? end.client : 0, own ? peer.pid : 0, peer.uid, own ? peer.command : "",
        now_ - end.since, receiver, end.terms.latest,     end.terms.depth};
    for (const LinkId link : values_under(state_.channels.links_by_end, id)) {
      add_counts(counts, link, end.side);
      if (!receiver) continue;
      for_each_loan(shared::lane_id(link, Side::sender),
                    [&](const shared::Lane& lane, std::uint32_t /*loan*/, const shared::LoanCopy& loan) {
                      if (loan.word.state() != shared::LoanState::out) return;
                      ++(loan.word.position() > lane.header->passed.load() ? record.queued : record.kept);
                    });
    }
    record.messages = counts.messages;
    record.dropped = counts.dropped;
    channels.ends.push_back(std::move(record));
  }
  return channels;
}

}  // namespace tensord::broker
