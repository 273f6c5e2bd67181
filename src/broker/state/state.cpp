#include "broker/state/state.hpp"

#include <algorithm>

#include "base/sizes.hpp"
#include "broker/state/memory_applier.hpp"
#include "broker/state/name_applier.hpp"
#include "shared/control.hpp"

namespace tensord::broker {
namespace {

static_assert(shared::kMaxCells <= Slots::kMost && shared::kSlots <= Slots::kMost);

std::uint64_t size_of(const wire::Content& content) { return content.index.size() + content.annotations.size(); }

std::uint64_t answer_size(const wire::Result& result) {
  if (const auto* served = std::get_if<wire::Revisions>(&result))
    return served->revisions.size() * sizeof(std::uint64_t);
  if (const auto* many = std::get_if<wire::FoundMany>(&result)) {
    std::uint64_t bytes = many->grants.size() * sizeof(wire::Grant);
    for (const wire::FoundItem& item : many->items) bytes += sizeof item + size_of(item.content);
    return bytes;
  }
  const auto* found = std::get_if<wire::Found>(&result);
  return found == nullptr ? 0 : found->grants.size() * sizeof(wire::Grant) + size_of(found->content);
}

// Applies the records about clients and what they make, which are all that the other two appliers leave.
class Applier : Tally {
 public:
  using Tally::Tally;

  void operator()(const CountersRaised& raised) {
    state_.last_id = std::max(state_.last_id, raised.last_id);
    state_.last_revision = std::max(state_.last_revision, raised.last_revision);
  }

  void operator()(const ClientAdded& added) {
    state_.last_id = std::max(state_.last_id, added.client);
    state_.clients[added.client] = {.peer = added.peer,
                                    .secret = added.secret,
                                    .lock_token = added.lock_token,
                                    .since = added.since,
                                    .knows_sparse = added.knows_sparse};
    state_.client_by_secret[added.secret] = added.client;
    state_.lock_tokens.take(added.lock_token - 1);
    count(state_.clients[added.client], +1);
  }
  void operator()(const ForkBegun& begun) { state_.forks[begun.child] = begun.parent; }
  void operator()(const ForkFinished& finished) { state_.forks.erase(finished.child); }
  void operator()(const PeerChanged& changed) {
    Client& client = state_.clients.at(changed.client);
    count(client, -1);
    client.peer = changed.peer;
    count(client, +1);
  }
  void operator()(const NoticeTaken& taken) { state_.clients.at(taken.client).last_one_way = taken.number; }
  void operator()(const ClientRemoved& removed) {
    const Client& client = state_.clients.at(removed.client);
    count(client, -1);
    state_.client_by_secret.erase(client.secret);
    state_.lock_tokens.give_back(client.lock_token - 1);
    state_.clients.erase(removed.client);
  }

  void operator()(const ImportWatched& watched) { state_.clients.at(watched.client).imports.insert(watched.segment); }
  void operator()(const ImportForgotten& forgotten) {
    state_.clients.at(forgotten.client).imports.erase(forgotten.segment);
  }

  void operator()(const HoldAdded& added) {
    Client& client = state_.clients.at(added.client);
    const std::uint32_t slot = shared::slot_of(added.hold);
    client.slots.take(slot);
    tally(client.peer.uid, &UserUsage::holds, 1, +1);
    if (client.holds.size() <= slot) client.holds.resize(slot + 1);
    client.holds[slot] = {added.hold, added.part, added.since};
    Buffer& buffer = state_.buffers.at(added.part.buffer);
    buffer.holds.emplace(added.client, added.hold);
    buffer.writers += added.part.writable;
    client.held_bytes[buffer.pool] += buffer.size;
  }
  void operator()(const HoldChanged& changed) {
    Part& part = state_.clients.at(changed.client).holds.at(shared::slot_of(changed.hold)).part;
    change(state_.buffers.at(part.buffer).writers, changed.writable != part.writable, changed.writable ? +1 : -1);
    part.writable = changed.writable;
  }
  void operator()(const HoldDropped& dropped) {
    Client& client = state_.clients.at(dropped.client);
    Hold& hold = client.holds.at(shared::slot_of(dropped.hold));
    const Part part = std::exchange(hold, {hold.id}).part;
    client.slots.give_back(shared::slot_of(dropped.hold));
    tally(client.peer.uid, &UserUsage::holds, 1, -1);
    Buffer& buffer = state_.buffers.at(part.buffer);
    buffer.holds.erase({dropped.client, dropped.hold});
    change(buffer.writers, part.writable, -1);
    if (change(client.held_bytes[buffer.pool], buffer.size, -1) == 0) client.held_bytes.erase(buffer.pool);
  }
  void operator()(const SlotUsed& used) {
    std::vector<Hold>& holds = state_.clients.at(used.client).holds;
    holds.resize(std::max<std::size_t>(holds.size(), shared::slot_of(used.hold) + 1));
    holds[shared::slot_of(used.hold)].id = used.hold;
  }

  void operator()(const MakerElected& elected) {
    state_.makers[elected.name] = elected.client;
    Client& client = state_.clients.at(elected.client);
    client.making.insert(elected.name);
    tally(client.peer.uid, &UserUsage::making, 1, +1);
  }
  void operator()(const MakerRemoved& removed) {
    Client& client = state_.clients.at(state_.makers.at(removed.name));
    client.making.erase(removed.name);
    tally(client.peer.uid, &UserUsage::making, 1, -1);
    state_.makers.erase(removed.name);
  }

  void operator()(const TicketAdded& added) {
    state_.tickets[added.ticket] = added.entry;
    state_.ticket_expiries.emplace(added.entry.expiry, added.ticket);
    if (added.entry.sponsor != 0) state_.sponsored_tickets.emplace(added.entry.sponsor, added.ticket);
    count(added.entry.value, added.ticket.size(), +1);
    tally(added.entry.value.owner, &UserUsage::tickets, 1, +1);
  }
  void operator()(const TicketClaimed& claimed) { change(state_.tickets.at(claimed.ticket).claims, 1, -1); }
  void operator()(const TicketExpirySet& set) {
    state_.ticket_expiries.erase({std::exchange(state_.tickets.at(set.ticket).expiry, set.expiry), set.ticket});
    state_.ticket_expiries.emplace(set.expiry, set.ticket);
  }
  void operator()(const TicketsRenewed& renewed) { state_.last_claims[renewed.sponsor] = renewed.at; }
  void operator()(const TicketRemoved& removed) {
    const Ticket& ticket = state_.tickets.at(removed.ticket);
    count(ticket.value, removed.ticket.size(), -1);
    tally(ticket.value.owner, &UserUsage::tickets, 1, -1);
    state_.ticket_expiries.erase({ticket.expiry, removed.ticket});
    state_.sponsored_tickets.erase({ticket.sponsor, removed.ticket});
    const auto sibling = state_.sponsored_tickets.lower_bound({ticket.sponsor, ""});
    if (sibling == state_.sponsored_tickets.end() || sibling->first != ticket.sponsor)
      state_.last_claims.erase(ticket.sponsor);
    state_.tickets.erase(removed.ticket);
  }

  void operator()(const GradientSet& set) {
    StoredValue& value = state_.gradients[set.key];
    count(value, 0, -1);
    value = set.value;
    count(value, 0, +1);
  }
  void operator()(const GradientRemoved& removed) {
    count(state_.gradients.at(removed.key), 0, -1);
    state_.gradients.erase(removed.key);
  }

  void operator()(const AnswerKept& kept) {
    Client& client = state_.clients.at(kept.client);
    if (client.answers.emplace(kept.request, kept.result).second) count(client, kept.result, +1);
  }
  void operator()(const AnswerForgotten& forgotten) {
    Client& client = state_.clients.at(forgotten.client);
    count(client, client.answers.at(forgotten.request), -1);
    client.answers.erase(forgotten.request);
  }

  void operator()(const EndAdded& added) {
    state_.last_id = std::max(state_.last_id, added.end);
    state_.channels.apply(added);
    count_channel(added.entry.client, ChannelState::descriptors_for(added.entry), +1);
  }

  void operator()(const LinkAdded& added) {
    state_.last_id = std::max(state_.last_id, added.link);
    state_.channels.apply(added);
    count_link(added.link, +1);
  }

  void operator()(const EndRemoved& removed) {
    const End& end = state_.channels.ends.at(removed.end);
    count_channel(end.client, ChannelState::descriptors_for(end), -1);
    state_.channels.apply(removed);
  }
  void operator()(const LinkLeft& left) {
    count_link(left.link, -1);
    state_.channels.apply(left);
    count_link(left.link, +1);
  }
  void operator()(const LinkRemoved& removed) {
    count_link(removed.link, -1);
    state_.channels.apply(removed);
  }

  void operator()(const LoanPinned& pinned) {
    if (state_.channels.apply(pinned)) ++state_.buffers.at(pinned.pin.buffer).daemon_refs;
  }

  void operator()(const LoanUnpinned& unpinned) {
    state_.channels.apply(unpinned);
    change(state_.buffers.at(unpinned.pin.buffer).daemon_refs, 1, -1);
  }

 private:
  using Tally::count;

  void count(const Client& client, int sign) {
    tally(client.peer.uid, &UserUsage::clients, 1, sign);
    tally(client.peer.uid, &UserUsage::holds, client.slots.taken(), sign);
    tally(client.peer.uid, &UserUsage::making, client.making.size(), sign);
    tally(client.peer.uid, &UserUsage::answer_bytes, client.answer_bytes, sign);
    tally(client.peer.uid, &UserUsage::channel_descriptors, client.channel_descriptors, sign);
    if (client.knows_sparse) tally(client.peer.uid, &UserUsage::segments, client.locked_segments.size(), sign);
  }

  void count_link(LinkId id, int sign) {
    const Link& link = state_.channels.links.at(id);
    count_channel(link.receiver.client, ChannelState::descriptors_for(link), sign);
  }

  // A link can outlast its receiver.
  void count_channel(ClientId id, std::uint64_t descriptors, int sign) {
    const auto client = state_.clients.find(id);
    if (client == state_.clients.end()) return;
    change(client->second.channel_descriptors, descriptors, sign);
    tally(client->second.peer.uid, &UserUsage::channel_descriptors, descriptors, sign);
  }

  void count(Client& client, const wire::Result& answer, int sign) {
    change(client.answer_bytes, answer_size(answer), sign);
    tally(client.peer.uid, &UserUsage::answer_bytes, answer_size(answer), sign);
  }
};

}  // namespace

const Hold* Client::find_hold(HoldId id) const {
  const std::uint32_t slot = shared::slot_of(id);
  return slot < holds.size() && holds[slot].id == id && holds[slot].live() ? &holds[slot] : nullptr;
}

HoldId Client::next_hold() const {
  const std::uint32_t slot = slots.next();
  return shared::next_generation(slot < holds.size() && holds[slot].id != 0 ? holds[slot].id : slot);
}

void State::apply(const Record& record, Origin origin) {
  if (!watcher.current.expired()) watcher.current.lock()->before(record);
  const auto apply_chosen = [&]<class Kind>(const Kind& chosen) {
    if constexpr (std::is_invocable_v<MemoryApplier, Kind>) {
      MemoryApplier(*this, origin)(chosen);
    } else if constexpr (std::is_invocable_v<NameApplier, Kind>) {
      NameApplier(*this, origin)(chosen);
    } else {
      Applier(*this, origin)(chosen);
    }
  };
  std::visit(apply_chosen, record);
}

UserUsage State::usage_of(Uid uid) const {
  const auto found = users.find(uid);
  return found == users.end() ? UserUsage{} : found->second;
}

std::uint64_t State::pools_of(const StoredValue& value) const {
  std::uint64_t bits = 0;
  for (const Part& part : value.parts) bits |= std::uint64_t{1} << buffers.at(part.buffer).pool;
  return bits;
}

std::uint64_t State::length_of(const StoredValue& value, std::optional<PoolId> pool) const {
  std::uint64_t bytes = 0;
  for (const Part& part : distinct_parts(value)) {
    const Buffer& buffer = buffers.at(part.buffer);
    if (pool.value_or(buffer.pool) == buffer.pool) bytes += buffer.length;
  }
  return bytes;
}

std::uint64_t balance_of(const std::map<Uid, std::uint64_t>& balances, Uid uid) {
  const auto found = balances.find(uid);
  return found == balances.end() ? 0 : found->second;
}

std::uint64_t stored_size(const StoredValue& value, std::size_t key_bytes) {
  constexpr std::uint64_t kOverhead = 256;
  // A key is kept in an index too.
  return kOverhead + 2 * key_bytes + value.parts.size() * sizeof(Part) + size_of(value.content);
}

std::uint64_t stored_size(const Copy& copy, std::size_t key_bytes) {
  return stored_size(StoredValue(), key_bytes) + copy.lengths.size() * sizeof(Part) + size_of(copy.content);
}

std::vector<std::uint64_t> lengths_of(const State& state, const StoredValue& value) {
  std::vector<std::uint64_t> lengths;
  lengths.reserve(value.parts.size());
  for (const Part& part : value.parts) lengths.push_back(state.buffers.at(part.buffer).length);
  return lengths;
}

std::uint64_t disk_size(const std::vector<std::uint64_t>& lengths) {
  constexpr std::uint64_t kBlock = 4 * kKiB;
  // A block more for the checksum, and for the row in the catalogue.
  std::uint64_t bytes = kBlock;
  for (const std::uint64_t length : lengths) bytes += round_up(length, kBlock);
  return bytes;
}

std::vector<Part> distinct_parts(const StoredValue& value) {
  std::vector<Part> parts = value.parts;
  std::sort(parts.begin(), parts.end(), [](const Part& a, const Part& b) {
    return std::pair(a.buffer, b.writable) < std::pair(b.buffer, a.writable);
  });
  const auto same_buffer = [](const Part& a, const Part& b) { return a.buffer == b.buffer; };
  parts.erase(std::unique(parts.begin(), parts.end(), same_buffer), parts.end());
  return parts;
}

}  // namespace tensord::broker
