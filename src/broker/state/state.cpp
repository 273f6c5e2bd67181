#include "broker/state/state.hpp"

#include <algorithm>
#include <cassert>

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

// The broker makes only records that fit the state, so a failed lookup here is a bug, and stops the daemon.
class Applier {
 public:
  Applier(State& state, Origin origin) : state_(state), origin_(origin) {}

  void operator()(const CountersRaised& raised) {
    state_.last_id = std::max(state_.last_id, raised.last_id);
    state_.last_revision = std::max(state_.last_revision, raised.last_revision);
  }

  void operator()(const ClientAdded& added) {
    state_.last_id = std::max(state_.last_id, added.client);
    state_.clients[added.client] = {
        .peer = added.peer, .secret = added.secret, .lock_token = added.lock_token, .since = added.since};
    state_.client_by_secret[added.secret] = added.client;
    state_.lock_tokens.take(added.lock_token - 1);
    count(state_.clients[added.client], +1);
  }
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

  void operator()(const SegmentAdded& added) {
    state_.last_id = std::max(state_.last_id, added.segment);
    state_.segments[added.segment] = {.pool = added.pool, .size = added.size};
    state_.pools.at(added.pool).reserved += added.size;
    state_.pools[added.pool].unused += added.size;
  }
  void operator()(const SegmentCommitted& committed) {
    Segment& segment = state_.segments.at(committed.segment);
    segment.committed = true;
    state_.pools[segment.pool].empty_segments.emplace(segment.size, committed.segment);
  }
  void operator()(const SegmentUsed& used) { state_.segments.at(used.segment).fresh = false; }
  void operator()(const SegmentTainted& tainted) {
    Segment& segment = state_.segments.at(tainted.segment);
    segment.tainted = true;
    state_.pools[segment.pool].gaps.forget_segment(tainted.segment);
  }
  void operator()(const SegmentRetired& retired) {
    const Segment& segment = state_.segments.at(retired.segment);
    PoolUsage& pool = state_.pools[segment.pool];
    change(pool.reserved, segment.size, -1);
    change(pool.unused, segment.size, -1);
    pool.empty_segments.erase({segment.size, retired.segment});
    state_.segments.erase(retired.segment);
  }

  void operator()(const ImportWatched& watched) { state_.clients.at(watched.client).imports.insert(watched.segment); }
  void operator()(const ImportForgotten& forgotten) {
    state_.clients.at(forgotten.client).imports.erase(forgotten.segment);
  }

  void operator()(const BufferAdded& added) {
    state_.last_id = std::max(state_.last_id, added.buffer);
    Segment& segment = state_.segments.at(added.segment);
    PoolUsage& pool = state_.pools[segment.pool];
    const Place place{added.segment, added.offset};
    if (segment.buffers++ == 0) {
      segment.fresh = false;
      pool.empty_segments.erase({segment.size, added.segment});
      change(pool.unused, segment.size, -1);
      pool.gaps.add({added.segment, 0}, segment.size);
    }
    pool.gaps.take(place, added.size);
    pool.length_of_buffers += added.length;
    pool.cells.take(added.cell);
    add_to(pool.charged, added.charged_to, added.size, +1);
    if (added.size == segment.size) tally(added.charged_to, &UserUsage::segments, 1, +1);
    state_.buffers[added.buffer] = {.place = place,
                                    .size = added.size,
                                    .length = added.length,
                                    .pool = segment.pool,
                                    .charged_to = added.charged_to,
                                    .cell = added.cell};
  }
  void operator()(const LengthChanged& changed) {
    Buffer& buffer = state_.buffers.at(changed.buffer);
    state_.pools[buffer.pool].length_of_buffers += changed.length - buffer.length;
    buffer.length = changed.length;
  }
  void operator()(const BufferFreed& freed) {
    const Buffer& buffer = state_.buffers.at(freed.buffer);
    Segment& segment = state_.segments.at(buffer.place.segment);
    PoolUsage& pool = state_.pools[buffer.pool];
    if (change(segment.buffers, 1, -1) == 0) {
      pool.gaps.forget_segment(buffer.place.segment);
      pool.empty_segments.emplace(segment.size, buffer.place.segment);
      pool.unused += segment.size;
    } else if (!segment.tainted) {
      pool.gaps.add(buffer.place, buffer.size);
    }
    change(pool.length_of_buffers, buffer.length, -1);
    pool.cells.give_back(buffer.cell);
    add_to(pool.charged, buffer.charged_to, buffer.size, -1);
    if (buffer.size == segment.size) tally(buffer.charged_to, &UserUsage::segments, 1, -1);
    state_.buffers.erase(freed.buffer);
  }

  void operator()(const HoldAdded& added) {
    Client& client = state_.clients.at(added.client);
    const std::uint32_t slot = shared::slot_of(added.hold);
    client.slots.take(slot);
    tally(client.peer.uid, &UserUsage::holds, 1, +1);
    if (client.holds.size() <= slot) client.holds.resize(slot + 1);
    client.holds[slot] = {added.hold, added.part};
    Buffer& buffer = state_.buffers.at(added.part.buffer);
    buffer.holds.emplace(added.client, added.hold);
    buffer.writers += added.part.writable;
  }
  void operator()(const HoldChanged& changed) {
    Part& part = state_.clients.at(changed.client).holds.at(shared::slot_of(changed.hold)).part;
    change(state_.buffers.at(part.buffer).writers, changed.writable != part.writable, changed.writable ? +1 : -1);
    part.writable = changed.writable;
  }
  void operator()(const HoldDropped& dropped) {
    Client& client = state_.clients.at(dropped.client);
    const Part part = std::exchange(client.holds.at(shared::slot_of(dropped.hold)).part, {});
    client.slots.give_back(shared::slot_of(dropped.hold));
    tally(client.peer.uid, &UserUsage::holds, 1, -1);
    Buffer& buffer = state_.buffers.at(part.buffer);
    buffer.holds.erase({dropped.client, dropped.hold});
    change(buffer.writers, part.writable, -1);
  }
  void operator()(const SlotUsed& used) {
    std::vector<Hold>& holds = state_.clients.at(used.client).holds;
    holds.resize(std::max<std::size_t>(holds.size(), shared::slot_of(used.hold) + 1));
    holds[shared::slot_of(used.hold)].id = used.hold;
  }

  void operator()(const NameSet& set) {
    const auto [entry, is_new] = state_.names.try_emplace(set.name);
    if (is_new) state_.sorted_names.insert(set.name);
    Name& name = entry->second;
    count(set.name, name, -1);
    name = set.entry;
    count(set.name, name, +1);
    state_.last_revision = std::max(state_.last_revision, name.revision);
  }
  void operator()(const NameUsed& used) {
    Name& name = state_.names.at(used.name);
    NamesByUse& by_use = state_.evictable_names.at(name.value.owner);
    by_use.erase({std::exchange(name.used, used.when), used.name});
    by_use.emplace(used.when, used.name);
  }
  void operator()(const NameRemoved& removed) {
    count(removed.name, state_.names.at(removed.name), -1);
    state_.names.erase(removed.name);
    state_.sorted_names.erase(removed.name);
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
    count_channel(added.entry.client, ChannelState::descriptors_for(1, 0), +1);
  }

  void operator()(const LinkAdded& added) {
    state_.last_id = std::max(state_.last_id, added.link);
    state_.channels.apply(added);
    count_link(added.link, +1);
  }

  void operator()(const EndRemoved& removed) {
    count_channel(state_.channels.ends.at(removed.end).client, ChannelState::descriptors_for(1, 0), -1);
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

  void operator()(const BufferRecharged& recharged) {
    Buffer& buffer = state_.buffers.at(recharged.buffer);
    auto& charged = state_.pools[buffer.pool].charged;
    if (buffer.size == state_.segments.at(buffer.place.segment).size) {
      tally(buffer.charged_to, &UserUsage::segments, 1, -1);
      tally(recharged.charged_to, &UserUsage::segments, 1, +1);
    }
    add_to(charged, std::exchange(buffer.charged_to, recharged.charged_to), buffer.size, -1);
    add_to(charged, buffer.charged_to, buffer.size, +1);
  }

 private:
  // Adds to a count, or with a sign of -1 takes back what was added.
  template <class Count>
  Count change(Count& count, std::uint64_t amount, int sign) const {
    assert(sign > 0 || count >= amount || origin_ == Origin::journal);
    return count += static_cast<Count>(sign * amount);
  }

  // Zero balances are dropped, so that the map follows the live state.
  void add_to(std::map<Uid, std::uint64_t>& balances, Uid uid, std::uint64_t bytes, int sign) const {
    if (change(balances[uid], bytes, sign) == 0) balances.erase(uid);
  }

  void tally(Uid uid, std::uint64_t UserUsage::*what, std::uint64_t amount, int sign) {
    if (amount == 0) return;
    UserUsage& usage = state_.users[uid];
    if (change(usage.*what, amount, sign) == 0 && usage == UserUsage{}) state_.users.erase(uid);
  }

  void count(const Client& client, int sign) {
    tally(client.peer.uid, &UserUsage::clients, 1, sign);
    tally(client.peer.uid, &UserUsage::holds, client.slots.taken(), sign);
    tally(client.peer.uid, &UserUsage::making, client.making.size(), sign);
    tally(client.peer.uid, &UserUsage::answer_bytes, client.answer_bytes, sign);
    tally(client.peer.uid, &UserUsage::channel_descriptors, client.channel_descriptors, sign);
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

  void count(const std::string& key, const Name& name, int sign) {
    if (name.value.parts.empty()) return;
    count(name.value, key.size(), sign);
    tally(name.value.owner, &UserUsage::names, 1, sign);
    const auto list = [&](auto& index, Nanos instant) {
      if (sign > 0) index.emplace(instant, key);
      if (sign < 0) index.erase({instant, key});
    };
    if (name.expiry != kNever) list(state_.name_expiries, name.expiry);
    if (!name.evictable) return;
    NamesByUse& by_use = state_.evictable_names[name.value.owner];
    list(by_use, name.used);
    if (by_use.empty()) state_.evictable_names.erase(name.value.owner);
    for (const Part& part : distinct_parts(name.value)) {
      Buffer& buffer = state_.buffers.at(part.buffer);
      PoolUsage& pool = state_.pools[buffer.pool];
      const bool is_only_one = change(buffer.evictable_refs, 1, sign) == (sign > 0 ? 1U : 0U);
      if (is_only_one) change(pool.evictable_bytes, buffer.size, sign);
      change(pool.evictable_refs, 1, sign);
    }
  }

  // Counts a value as a daemon reference to its buffers and against its owner, or with a sign of -1 takes that back.
  void count(const StoredValue& value, std::size_t key_bytes, int sign) {
    if (value.parts.empty()) return;
    for (const Part& part : distinct_parts(value)) {
      Buffer& buffer = state_.buffers.at(part.buffer);
      change(buffer.daemon_refs, 1, sign);
      change(buffer.writers, part.writable, sign);
      change(state_.pools[buffer.pool].stored_bytes, buffer.size, sign);
    }
    add_to(state_.stored_bytes, value.owner, stored_size(value, key_bytes), sign);
  }

  State& state_;
  [[maybe_unused]] Origin origin_;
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

void State::apply(const Record& record, Origin origin) { std::visit(Applier(*this, origin), record); }

UserUsage State::usage_of(Uid uid) const {
  const auto found = users.find(uid);
  return found == users.end() ? UserUsage{} : found->second;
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
