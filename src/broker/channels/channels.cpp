#include "broker/channels/channels.hpp"

#include <algorithm>

#include "base/fail.hpp"
#include "base/text.hpp"
#include "wire/limits.hpp"

namespace tensord::broker {
namespace {

constexpr std::size_t kMaxEndsOfClient = 1024;

void require_valid(const wire::Join& join) {
  wire::check_name(join.channel);
  if (join.receiver && (join.depth == 0 || join.depth > shared::kMaxDepth)) {
    fail(Code::invalid_argument, "a receiver's depth must be 1 to ", shared::kMaxDepth, ", not ", join.depth);
  }
  if (!join.receiver && join.max_held > shared::kMaxHeld) {
    fail(Code::invalid_argument, "max_held can be at most ", shared::kMaxHeld, ", not ", join.max_held);
  }
  if (join.group.empty()) return;
  wire::check_name(join.group);
  if (!join.receiver || !join.streams) fail(Code::invalid_argument, "only a receiver with streams can be in a group");
  if (join.latest) {
    fail(Code::invalid_argument, "a member of a group must not drop its share of the work; use the policy block");
  }
}

}  // namespace

Outcome Channels::serve(Call& call, const wire::Join& join) {
  require_valid(join);
  access_.require_right_to_join(call, join);
  const ChannelState& channels = context_.channels();
  if (values_under(channels.ends_by_client, call.client).size() >= kMaxEndsOfClient) {
    fail(Code::out_of_memory, "a client can have at most ", kMaxEndsOfClient, " senders and receivers; close some");
  }
  limit_evictor_.make_room(call, {.stored_bytes = sizeof(End) + join.channel.size() + join.group.size()});

  const End end{.client = call.client,
                .channel = join.channel,
                .side = join.receiver ? Side::receiver : Side::sender,
                .terms = join.receiver ? shared::LinkTerms{join.latest, join.depth, 0, join.streams}
                                       : shared::LinkTerms{.max_held = join.max_held, .streams = join.streams},
                .since = context_.now(),
                .group = join.group};
  const std::vector<EndId> partners = partners_.of(end);
  require_descriptors(call, end, partners);

  const EndId id = context_.next_id();
  context_.commit(EndAdded{id, end});
  for (const EndId partner : partners) {
    join.receiver ? link(partner, id) : link(id, partner);
    context_.tell(partner);
  }
  return wire::Joined{id};
}

void Channels::link(EndId from, EndId to) {
  const End& sender = context_.channels().ends.at(from);
  const End& receiver = context_.channels().ends.at(to);
  const shared::LinkTerms terms{receiver.terms.latest, receiver.terms.depth, sender.terms.max_held,
                                sender.terms.streams && receiver.terms.streams};
  context_.commit(LinkAdded{context_.next_id(), {{from, sender.client}, {to, receiver.client}, terms}});
}

// A link counts against the user of its receiver.
void Channels::require_descriptors(const Call& call, const End& end, const std::vector<EndId>& partners) {
  const auto is_own = [&](EndId partner) {
    return context_.peer_of(context_.channels().ends.at(partner).client).uid == call.uid;
  };
  const std::size_t own_links = end.side == Side::receiver ? partners.size() : std::ranges::count_if(partners, is_own);
  const Peer& peer = context_.peer_of(call.client);
  const std::uint64_t own = ChannelState::descriptors_for(end) + ChannelState::kDescriptorsOfLink * own_links;
  const std::uint64_t in_all = ChannelState::descriptors_for(end) + ChannelState::kDescriptorsOfLink * partners.size();
  descriptor_room_.make(peer, own, in_all);
  if (const std::uint64_t limit = *limits_.limits_of(peer).descriptors;
      limits_.descriptors_of(call.uid) + own > limit) {
    refuse_at_limit(call.uid, cat(limit, " descriptors"), "descriptors", "close some senders or receivers");
  }
  if (!limits_.descriptors_allow(in_all)) {
    fail(Code::out_of_memory, "the daemon has no descriptors for another end of channel ", quote(end.channel),
         "; raise its limit with ulimit -n or LimitNOFILE");
  }
}

Outcome Channels::serve(Call& call, const wire::Leave& leave) {
  if (leave.link == 0) {
    remove_end(call.client, leave.end);
  } else if (const End* end = find_end(call.client, leave.end);
             end != nullptr && context_.channels().links_by_end.contains({leave.end, leave.link})) {
    leave_link(leave.link, end->side);
  }
  return wire::Done{};
}

Outcome Channels::serve(Call& call, const wire::ListLinks& list) {
  const End& end = end_of(call, list.end);
  wire::Links links{.ever_linked = end.ever_linked, .lost = counts_.lost_by(list.end)};
  for (const LinkId id : values_under(context_.channels().links_by_end, list.end)) {
    const Link& link = context_.channels().links.at(id);
    wire::LinkRecord& record = links.links.emplace_back(
        wire::LinkRecord{id, link.closed(), link.terms.latest, link.terms.depth, link.terms.max_held});
    record.streams = link.terms.streams;
    if (link.closed()) continue;
    if (end.side == Side::sender && record.streams) record.group = context_.channels().ends.at(link.receiver.end).group;
    const Peer& borrower = context_.peer_of(link.party(other(end.side)).client);
    for (PoolId pool = 0; pool < context_.pool_count(); ++pool) {
      record.readable |= std::uint64_t{access_.may(borrower, Right::read, pool)} << pool;
      record.blocking |= std::uint64_t{access_.may_block(borrower, pool)} << pool;
    }
    if (borrower.uid != context_.peer_of(call.client).uid) {
      record.allowances = allowances_.grant_in(shared::lane_id(id, end.side));
    }
  }
  return links;
}

Outcome Channels::serve(Call& call, const wire::OpenLink& open) const {
  end_of(call, open.end);
  if (open.link != 0 && !context_.channels().links_by_end.contains({open.end, open.link})) {
    fail(Code::not_found, "the link has ended");
  }
  return wire::LinkOpened{open.end, open.link};
}

void Channels::attach_link(LinkId link, std::byte* memory) {
  memory_.attach(link, shared::Link(memory, context_.channels().links.at(link).terms));
}

void Channels::tell_all_ends() {
  for (const auto& entry : context_.channels().ends) context_.tell(entry.first);
}

const End* Channels::find_end(ClientId client, EndId end) const {
  const auto& ends = context_.channels().ends;
  const auto found = ends.find(end);
  return found != ends.end() && found->second.client == client ? &found->second : nullptr;
}

const End& Channels::end_of(const Call& call, EndId end) const {
  const End* found = find_end(call.client, end);
  if (found == nullptr) fail(Code::closed, "the sender or receiver is closed");
  return *found;
}

void Channels::remove_end(ClientId client, EndId end) {
  const End* found = find_end(client, end);
  if (found != nullptr) found->group.empty() ? leave_channel(end) : remove_member(end);
}

void Channels::leave_channel(EndId id) {
  const Side side = context_.channels().ends.at(id).side;
  for (const LinkId link : values_under(context_.channels().links_by_end, id)) leave_link(link, side);
  context_.commit(EndRemoved{id});
  counts_.forget(id);
  leftovers_.forget(id);
}

// A sender that knows groups gives what was queued to another member itself. What the others had queued is lost.
void Channels::remove_member(EndId id) {
  const ChannelState& channels = context_.channels();
  const End member = channels.ends.at(id);
  std::uint64_t lost = 0;
  std::vector<EndId> stranded;
  for (const LinkId link_id : values_under(channels.links_by_end, id)) {
    const Link& old = channels.links.at(link_id);
    if (!old.closed() && old.terms.streams) continue;
    if (!old.closed()) stranded.push_back(old.sender.end);
    lost += memory_.queued_in(shared::lane_id(link_id, Side::sender));
  }
  leave_channel(id);

  for (const EndId sender : stranded) {
    const EndId next = partners_.member_for(channels.ends.at(sender), member.group);
    if (next == 0) continue;
    link(sender, next);
    context_.tell(next);
  }
  if (const EndId survivor = lost != 0 ? partners_.any_member(member.channel, member.group) : 0; survivor != 0) {
    counts_.count_lost(survivor, lost);
    context_.tell(survivor);
  }
}

// Both lenders forget their loans when they hear of this, so each loan that may still be used is taken over first.
void Channels::leave_link(LinkId id, Side side) {
  const Link& link = context_.channels().links.at(id);
  const LaneId outgoing = shared::lane_id(id, side);
  const LaneId incoming = ChannelState::reverse(outgoing);
  const std::optional<shared::Lane> lane = memory_.lane(incoming);
  const std::uint64_t passed = lane ? lane->header->passed.load() : 0;
  if (!link.closed()) {
    loans_.take_over_in(outgoing, shared::kMaxPosition);
    loans_.take_over_in(incoming, passed);
    if (lane && side == Side::sender && !context_.channels().ends.at(link.receiver.end).group.empty())
      counts_.count_lost(link.receiver.end, memory_.lane(outgoing)->header->held_back.load());
  }
  // The link closes first. Ending a takeover can end a lent hold, which would take the loans of an open link over
  // again.
  context_.commit(LinkLeft{id, side});
  for (const auto& [takeover, position] : context_.channels().takeovers_in(incoming)) {
    if (position > passed) loans_.end_takeover(takeover);
  }
  if (leftovers_.add(id)) {
    // Older ones may now give way.
    for (PoolId pool = 0; pool < context_.pool_count(); ++pool) context_.waits().wake({Topic::Kind::room, pool});
  }

  context_.tell(link.party(other(side)).end);
  loans_.check_later(outgoing);
}

void Channels::remove_client(ClientId client) {
  const ChannelState& channels = context_.channels();
  for (const EndId end : values_under(channels.ends_by_client, client)) remove_end(client, end);
  for (const LaneId lane : channels.lanes_borrowed_by(client)) {
    for (const auto& entry : channels.takeovers_in(lane)) loans_.end_takeover(entry.first);
    loans_.check_later(lane);
  }
}

}  // namespace tensord::broker
