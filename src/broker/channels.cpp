// How the ends of channels come and go, and the links between them.

#include <algorithm>

#include "base/fail.hpp"
#include "base/text.hpp"
#include "broker/broker.hpp"
#include "wire/limits.hpp"

namespace tensord::broker {
namespace {

constexpr std::size_t kMaxEndsOfClient = 1024;

}  // namespace

Broker::Outcome Broker::serve(Call& call, const wire::Join& join) {
  wire::check_name(join.channel);
  if (join.receiver && (join.depth == 0 || join.depth > shared::kMaxDepth)) {
    fail(Code::invalid_argument, "a receiver's depth must be 1 to ", shared::kMaxDepth, ", not ", join.depth);
  }
  if (!join.receiver && join.max_held > shared::kMaxHeld) {
    fail(Code::invalid_argument, "max_held can be at most ", shared::kMaxHeld, ", not ", join.max_held);
  }
  require_right_to_join(call, join);
  const ChannelState& channels = state_.channels;
  if (values_under(channels.ends_by_client, call.client).size() >= kMaxEndsOfClient) {
    fail(Code::out_of_memory, "a client can have at most ", kMaxEndsOfClient, " senders and receivers; close some");
  }
  charge(call, {.stored_bytes = sizeof(End) + join.channel.size()});

  const End end{.client = call.client,
                .channel = join.channel,
                .side = join.receiver ? Side::receiver : Side::sender,
                .terms = join.receiver ? shared::LinkTerms{join.latest, join.depth}
                                       : shared::LinkTerms{.max_held = join.max_held},
                .since = now_};
  std::vector<EndId> partners = values_under(channels.ends_by_channel, join.channel);
  std::erase_if(partners, [&](EndId partner) { return !may_link(end, channels.ends.at(partner)); });
  const auto is_own = [&](EndId partner) { return peer_of(channels.ends.at(partner).client).uid == call.uid; };
  const std::size_t own_links = join.receiver ? partners.size() : std::ranges::count_if(partners, is_own);
  if (const std::uint64_t limit = *limits_of(peer_of(call.client)).descriptors;
      descriptors_of(call.uid) + ChannelState::descriptors_for(1, own_links) > limit) {
    refuse_at_limit(call.uid, cat(limit, " descriptors"), "descriptors", "close some senders or receivers");
  }
  if (!descriptors_allow(ChannelState::descriptors_for(1, partners.size()))) {
    fail(Code::out_of_memory, "the daemon has no descriptors for another end of channel ", quote(join.channel),
         "; raise its limit with ulimit -n or LimitNOFILE");
  }

  const EndId id = state_.last_id + 1;
  commit(EndAdded{id, end});
  for (const EndId partner : partners) {
    const auto [from, to] = join.receiver ? std::pair(partner, id) : std::pair(id, partner);
    const End& sender = channels.ends.at(from);
    const End& receiver = channels.ends.at(to);
    const shared::LinkTerms terms{receiver.terms.latest, receiver.terms.depth, sender.terms.max_held};
    commit(LinkAdded{state_.last_id + 1, {{from, sender.client}, {to, receiver.client}, terms}});
    tell(partner);
  }
  return wire::Joined{id};
}

bool Broker::may_block(const Peer& peer, PoolId pool) const {
  return may(peer, settings_.pools[pool].readers_may_block ? Right::read : Right::write, pool);
}

void Broker::require_right_to_join(const Call& call, const wire::Join& join) const {
  const Peer& peer = peer_of(call.client);
  const std::optional<PoolId> owner = pool_with_prefix_of(join.channel);
  bool may_join = false;
  bool blocks = false;
  for (PoolId pool = 0; pool < settings_.pools.size(); ++pool) {
    if (owner.value_or(pool) != pool) continue;
    may_join = may_join || may(peer, join.receiver ? Right::read : Right::write, pool);
    blocks = blocks || may_block(peer, pool);
  }
  if (!may_join) require(call, join.receiver ? Right::read : Right::write, owner.value_or(0));
  if (join.receiver && !join.latest && !blocks) {
    fail(Code::permission_denied, "user ", peer.uid,
         " has only the read right, and so may not hold back the senders of ", quote(join.channel),
         "; use the policy latest, or set the pool's readers_may_block");
  }
}

bool Broker::may_link(const End& one, const End& other) const {
  if (one.side == other.side) return false;
  const auto [sender, receiver] = one.side == Side::sender ? std::pair(&one, &other) : std::pair(&other, &one);
  return may_send_to(peer_of(sender->client), peer_of(receiver->client));
}

bool Broker::may_send_to(const Peer& sender, const Peer& receiver) const {
  for (PoolId pool = 0; pool < settings_.pools.size(); ++pool) {
    if (may(sender, Right::write, pool) && may(receiver, Right::read, pool)) return true;
  }
  return false;
}

void Broker::tell(EndId end) {
  const auto found = state_.channels.ends.find(end);
  if (found == state_.channels.ends.end()) return;
  ledgers_.at(found->second.client).header().channel_news.fetch_add(1);
  output_.wakes.push_back(end);
}

void Broker::tell_all_ends() {
  for (const auto& entry : state_.channels.ends) tell(entry.first);
}

const End* Broker::find_end(ClientId client, EndId end) const {
  const auto found = state_.channels.ends.find(end);
  return found != state_.channels.ends.end() && found->second.client == client ? &found->second : nullptr;
}

const End& Broker::end_of(const Call& call, EndId end) const {
  const End* found = find_end(call.client, end);
  if (found == nullptr) fail(Code::closed, "the sender or receiver is closed");
  return *found;
}

Broker::Outcome Broker::serve(Call& call, const wire::Leave& leave) {
  const End* end = find_end(call.client, leave.end);
  if (end != nullptr && leave.link == 0) {
    remove_end(leave.end);
  } else if (end != nullptr && state_.channels.links_by_end.contains({leave.end, leave.link})) {
    leave_link(leave.link, end->side);
  }
  return wire::Done{};
}

void Broker::remove_end(EndId end) {
  const Side side = state_.channels.ends.at(end).side;
  for (const LinkId link : values_under(state_.channels.links_by_end, end)) leave_link(link, side);
  commit(EndRemoved{end});
  counts_of_gone_links_.erase(end);
  leftovers_.forget(end);
}

// Both lenders forget their loans when they hear of this, so each loan that may still be used is pinned first.
void Broker::leave_link(LinkId id, Side side) {
  const Link& link = state_.channels.links.at(id);
  const LaneId outgoing = shared::lane_id(id, side);
  const LaneId incoming = ChannelState::reverse(outgoing);
  const std::optional<shared::Lane> lane = lane_of(incoming);
  const std::uint64_t passed = lane ? lane->header->passed.load() : 0;
  if (!link.closed()) {
    pin_loans_in(outgoing, shared::kMaxPosition);
    pin_loans_in(incoming, passed);
  }
  // Unpinning can end a lent hold, which would pin the loans of an open link again.
  commit(LinkLeft{id, side});
  for (const auto& [pin, position] : state_.channels.takeovers_in(incoming)) {
    if (position > passed) unpin(pin);
  }
  if (leftovers_.add(id)) {
    // Older ones may now give way.
    for (PoolId pool = 0; pool < settings_.pools.size(); ++pool) waits_.wake({Topic::Kind::room, pool});
  }

  tell(link.party(other(side)).end);
  lanes_to_sweep_.insert(outgoing);
}

// It comes before the client's holds end, because they are what makes its loans believable.
void Broker::leave_channels(ClientId client) {
  for (const EndId end : values_under(state_.channels.ends_by_client, client)) remove_end(end);
  for (const LaneId lane : state_.channels.lanes_borrowed_by(client)) {
    for (const auto& entry : state_.channels.takeovers_in(lane)) unpin(entry.first);
    lanes_to_sweep_.insert(lane);
  }
}

void Broker::remove_link_if_done(LinkId id) {
  const Link& link = state_.channels.links.at(id);
  if (!link.closed() || state_.channels.has_takeovers(id)) return;
  for (const Side side : {Side::sender, Side::receiver}) {
    if (!link.party(side).left) add_counts(counts_of_gone_links_[link.party(side).end], id, side);
    charges_told_.erase(shared::lane_id(id, side));
  }
  link_memory_.erase(id);
  commit(LinkRemoved{id});
}

Broker::Outcome Broker::serve(Call& call, const wire::ListLinks& list) {
  const End& end = end_of(call, list.end);
  wire::Links links{.ever_linked = end.ever_linked};
  for (const LinkId id : values_under(state_.channels.links_by_end, list.end)) {
    const Link& link = state_.channels.links.at(id);
    wire::LinkRecord& record = links.links.emplace_back(
        wire::LinkRecord{id, link.closed(), link.terms.latest, link.terms.depth, link.terms.max_held});
    if (link.closed()) continue;
    const Peer& borrower = peer_of(link.party(other(end.side)).client);
    for (PoolId pool = 0; pool < settings_.pools.size(); ++pool) {
      record.readable |= std::uint64_t{may(borrower, Right::read, pool)} << pool;
      record.blocking |= std::uint64_t{may_block(borrower, pool)} << pool;
    }
    if (borrower.uid != peer_of(call.client).uid) record.allowances = allowances_in(shared::lane_id(id, end.side));
  }
  return links;
}

// The lender counts all that is on loan in the lane, so what of that is already charged to the borrower is added back.
std::vector<std::uint64_t> Broker::allowances_in(LaneId lane) {
  if (std::none_of(settings_.pools.begin(), settings_.pools.end(), [](const PoolConfig& pool) { return pool.quota; })) {
    return {};
  }
  const Uid uid = peer_of(state_.channels.borrower(lane).client).uid;
  std::vector<std::uint64_t> charges = charges_told_[lane] = charges_of(uid);
  std::set<BufferId> counted;
  for (const auto& entry : state_.channels.takeovers_in(lane)) {
    const Buffer& buffer = state_.buffers.at(entry.first.buffer);
    if (buffer.charged_to == uid && counted.insert(entry.first.buffer).second) charges[buffer.pool] -= buffer.size;
  }
  std::vector<std::uint64_t> allowances;
  for (PoolId pool = 0; pool < charges.size(); ++pool) {
    const std::optional<std::uint64_t> quota = settings_.pools[pool].quota;
    allowances.push_back(quota ? *quota - std::min(*quota, charges[pool]) : UINT64_MAX);
  }
  return allowances;
}

std::vector<std::uint64_t> Broker::charges_of(Uid uid) const {
  std::vector<std::uint64_t> charges;
  charges.reserve(state_.pools.size());
  for (const PoolUsage& usage : state_.pools) charges.push_back(balance_of(usage.charged, uid));
  return charges;
}

void Broker::review_allowances() {
  std::erase_if(charges_told_, [&](const auto& entry) {
    const auto& [lane, told] = entry;
    if (state_.channels.links.at(shared::link_of(lane)).closed()) return true;
    const Uid uid = peer_of(state_.channels.borrower(lane).client).uid;
    for (PoolId pool = 0; pool < told.size(); ++pool) {
      if (!settings_.pools[pool].quota || balance_of(state_.pools[pool].charged, uid) == told[pool]) continue;
      tell(state_.channels.lender(lane).end);
      return true;
    }
    return false;
  });
}

Broker::Outcome Broker::serve(Call& call, const wire::OpenLink& open) {
  end_of(call, open.end);
  if (open.link != 0 && !state_.channels.links_by_end.contains({open.end, open.link})) {
    fail(Code::not_found, "the link has ended");
  }
  return wire::LinkOpened{open.end, open.link};
}

void Broker::attach_link(LinkId link, std::byte* memory) {
  link_memory_[link] = shared::Link(memory, state_.channels.links.at(link).terms);
}

}  // namespace tensord::broker
