#include "broker/reports/channel_report.hpp"

namespace tensord::broker {

wire::Channels ChannelReport::seen_by(const Peer& asker) const {
  wire::Channels channels;
  for (const auto& [channel, id] : context_.channels().ends_by_channel) {
    const End& end = context_.channels().ends.at(id);
    const Peer& peer = context_.peer_of(end.client);
    const bool own = access_.trusted(asker) || asker.uid == peer.uid;
    if (!own && !could_link(asker, end)) continue;

    const EndCounts counts = counts_.of(id);
    wire::EndRecord record{.channel = channel,
                           .end = id,
                           .client = own ? end.client : 0,
                           .pid = own ? peer.pid : 0,
                           .uid = peer.uid,
                           .command = own ? peer.command : "",
                           .age = context_.now() - end.since,
                           .receiver = end.side == Side::receiver,
                           .latest = end.terms.latest,
                           .depth = end.terms.depth,
                           .messages = counts.messages,
                           .dropped = counts.dropped,
                           .group = end.group};
    if (record.receiver) count_loans_to(id, record);
    channels.ends.push_back(std::move(record));
  }
  return channels;
}

bool ChannelReport::could_link(const Peer& asker, const End& end) const {
  const Peer& peer = context_.peer_of(end.client);
  const bool receiver = end.side == Side::receiver;
  const std::optional<PoolId> owner = access_.pool_with_prefix_of(end.channel);
  return (receiver ? access_.may_send_to(asker, peer) : access_.may_send_to(peer, asker)) &&
         (!owner || access_.may(asker, receiver ? Right::write : Right::read, *owner));
}

void ChannelReport::count_loans_to(EndId receiver, wire::EndRecord& record) const {
  for (const LinkId link : values_under(context_.channels().links_by_end, receiver)) {
    const LaneId lane = shared::lane_id(link, Side::sender);
    memory_.for_each_loan(lane, [&](auto /*index*/, const shared::LoanCopy& loan) {
      if (loan.word.state() != shared::LoanState::out) return;
      ++(loan.word.position() > memory_.lane(lane)->header->passed.load() ? record.queued : record.kept);
    });
  }
}

}  // namespace tensord::broker
