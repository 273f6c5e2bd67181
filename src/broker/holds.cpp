// A client releases a hold by changing its ledger, which the daemon does not see at once. That matters only where the
// hold may be the last thing to keep memory from others, and so two rules hold:
//   - Each hold on a buffer that has been shared and has no anchor is watched.
//   - While an allocation waits for room, each hold that could make room for it is watched.
// Every other release is collected at the client's next request, by aging, or when someone asks.

#include <algorithm>

#include "base/fail.hpp"
#include "broker/broker.hpp"
#include "wire/limits.hpp"

namespace tensord::broker {

using shared::HoldState;

const Hold& Broker::hold_of(const Call& call, HoldId hold) const {
  const Hold* found = state_.clients.at(call.client).find_hold(hold);
  if (found == nullptr) fail(Code::invalid_argument, "this client has no hold ", hold, "; was it released?");
  return *found;
}

wire::Grant Broker::describe(const Hold& hold) const {
  const Buffer& buffer = state_.buffers.at(hold.part.buffer);
  return {.hold = hold.id,
          .buffer = hold.part.buffer,
          .pool = buffer.pool,
          .segment = buffer.place.segment,
          .offset = buffer.place.offset,
          .length = buffer.length,
          .size = buffer.size,
          .cell = buffer.cell,
          .writable = hold.part.writable,
          .frozen = buffer.writers == 0};
}

// The buffer is new, or anchored, so that its other holds are already marked as shared.
wire::Grant Broker::grant(ClientId client, Part part) {
  const Buffer& buffer = state_.buffers.at(part.buffer);
  const Hold hold{state_.clients.at(client).next_hold(), part};
  const bool wanted = waits_.any({Topic::Kind::room, buffer.pool}) || settings_.pools[buffer.pool].traits.foreign;
  ledgers_.at(client).grant(
      hold.id, buffer.length,
      shared::kTouched | (buffer.daemon_refs > 0 ? shared::kElsewhere : 0) | (wanted ? shared::kWatched : 0));
  commit(HoldAdded{client, hold.id, part});
  return describe(hold);
}

wire::Found Broker::grant(const Call& call, const StoredValue& value, bool writable) {
  require(call, Right::read, value);
  charge(call, {.holds = value.parts.size()});
  wire::Found found{.content = value.content};
  found.grants.reserve(value.parts.size());
  for (const Part& part : value.parts) {
    const bool write = writable && part.writable && may_write(call.client, state_.buffers.at(part.buffer).pool);
    found.grants.push_back(grant(call.client, {part.buffer, write}));
  }
  return found;
}

StoredValue Broker::resolve(const Call& call, const wire::Value& value) {
  if (value.holds.empty() || value.holds.size() > wire::kMaxParts) {
    fail(Code::invalid_argument, "a value must have 1 to ", wire::kMaxParts, " buffers, not ", value.holds.size());
  }
  if (value.content.index.size() > wire::kMaxInlineIndexBytes ||
      value.content.annotations.size() > wire::kMaxAnnotationBytes) {
    fail(Code::invalid_argument, "a value's index has at most ", format_bytes(wire::kMaxInlineIndexBytes),
         " outside a buffer, and its annotations at most ", format_bytes(wire::kMaxAnnotationBytes));
  }
  StoredValue stored{.content = value.content, .owner = peer_of(call.client).uid};
  stored.parts.reserve(value.holds.size());
  for (const HoldId id : value.holds) {
    const Hold& hold = hold_of(call, id);
    if (ledgers_.at(call.client).read(id).has(shared::kLent)) mark_shared(call.client, id);
    stored.parts.push_back(hold.part);
  }
  return stored;
}

// Freezes the holds' buffers or, if others can still write some, lists those and freezes nothing.
wire::WritableElsewhere Broker::freeze(const Call& call, const std::vector<HoldId>& holds) {
  const auto others_write = [&](const Part& part) {
    return state_.buffers.at(part.buffer).writers > (part.writable ? 1U : 0U);
  };
  // Once for each buffer, however often it is listed.
  std::set<BufferId> collected;
  wire::WritableElsewhere contested;
  for (std::uint32_t index = 0; index < holds.size(); ++index) {
    const Part& part = hold_of(call, holds[index]).part;
    if (others_write(part) && collected.insert(part.buffer).second) collect_releases_on(part.buffer, call.client);
    if (others_write(part)) contested.parts.push_back(index);
  }
  if (!contested.parts.empty()) return contested;
  for (const HoldId hold : holds) {
    mark_shared(call.client, hold);
    if (hold_of(call, hold).part.writable) commit(HoldChanged{call.client, hold, false});
  }
  return contested;
}

Broker::Outcome Broker::serve(Call& call, const wire::Freeze& request) {
  if (wire::WritableElsewhere contested = freeze(call, request.holds); !contested.parts.empty()) return contested;
  for (const HoldId hold : request.holds) ledgers_.at(call.client).set_flags(hold, shared::kWatched);
  return wire::Done{};
}

// Comes before anyone else gains a hold on the buffer.
void Broker::mark_shared(ClientId client, HoldId hold) {
  const shared::Ledger ledger = ledgers_.at(client);
  const shared::HoldWord seen = ledger.set_flags(hold, shared::kElsewhere);
  const auto [id, writable] = state_.clients.at(client).find_hold(hold)->part;
  // Sending froze it, and only now is there anyone to tell.
  if (writable && seen.has(shared::kLent)) commit(HoldChanged{client, hold, false});
  const Buffer& buffer = state_.buffers.at(id);
  if (!writable || buffer.holds.size() > 1 || buffer.daemon_refs > state_.channels.takeovers_on(id).size()) return;
  const std::uint64_t length = std::min(ledger.entry(hold).length.load(std::memory_order_relaxed), buffer.size);
  if (length != buffer.length) commit(LengthChanged{id, length});
}

// Ends the hold if it is not in use, and otherwise makes sure that its release is heard of.
void Broker::watch(ClientId client, HoldId hold) {
  shared::HoldWord seen = ledgers_.at(client).set_flags(hold, shared::kWatched);
  seen.flags |= shared::kWatched;
  revoke(client, hold, seen);
}

bool Broker::revoke(ClientId client, HoldId hold, shared::HoldWord seen) {
  const shared::Ledger ledger = ledgers_.at(client);
  if (seen.state == HoldState::in_use || !ledger.revoke(hold, seen)) return false;
  if (seen.state == HoldState::cached) {
    ledger.header().revocations.fetch_add(1, std::memory_order_release);
    // The client counted it as returned when it cached it, and freeing it will count it again.
    const Buffer& buffer = state_.buffers.at(state_.clients.at(client).find_hold(hold)->part.buffer);
    if (buffer.daemon_refs == 0 && buffer.holds.size() == 1 && !state_.segments.at(buffer.place.segment).tainted) {
      --counters_[buffer.pool].returned;
    }
  }
  drop_hold(client, hold, seen);
  return true;
}

void Broker::release(ClientId client, HoldId hold) {
  if (state_.clients.at(client).find_hold(hold) == nullptr) return;
  const shared::HoldWord seen = ledgers_.at(client).read(hold);
  ledgers_.at(client).erase(hold);
  drop_hold(client, hold, seen);
}

// `last` is what its word said when it ended.
void Broker::drop_hold(ClientId client, HoldId hold, shared::HoldWord last) {
  const BufferId id = state_.clients.at(client).find_hold(hold)->part.buffer;
  if (is_lent(last)) pin_loans_of(client, id);
  commit(HoldDropped{client, hold});
  if (last.has(shared::kLent)) recharge(id);
  const Buffer& buffer = state_.buffers.at(id);
  if (buffer.daemon_refs > 0) return;
  if (buffer.holds.empty()) unheld_.push_back(id);
  if (buffer.holds.size() <= 1) waits_.wake({Topic::Kind::sole_holder, id});
}

// Follows the record by which a name, a ticket or a gradient let go of the value.
void Broker::unanchored(const StoredValue& value) {
  for (const Part& part : distinct_parts(value)) {
    const Buffer& buffer = state_.buffers.at(part.buffer);
    if (buffer.daemon_refs > 0) continue;
    if (buffer.holds.empty()) unheld_.push_back(part.buffer);
    for (const auto& [client, hold] : std::vector(buffer.holds.begin(), buffer.holds.end())) watch(client, hold);
    waits_.wake({Topic::Kind::sole_holder, part.buffer});
  }
}

void Broker::free_unheld_buffers() {
  for (sweep_lanes(); !unheld_.empty(); sweep_lanes()) {
    const BufferId id = unheld_.back();
    unheld_.pop_back();
    remove_gradients_of(id);
    const SegmentId segment_id = state_.buffers.at(id).place.segment;
    commit(BufferFreed{id});

    const Segment& segment = state_.segments.at(segment_id);
    waits_.wake({Topic::Kind::room, segment.pool});
    const bool reusable = !segment.tainted && !settings_.pools[segment.pool].traits.foreign;
    if (reusable) ++counters_[segment.pool].returned;
    if (segment.buffers > 0) continue;
    if (reusable) {
      emptied_since_aging_.insert(segment_id);
      start_aging();
    } else {
      retire(segment_id);
    }
  }
}

void Broker::collect_releases(ClientId client) {
  const shared::Ledger ledger = ledgers_.at(client);
  const std::vector<Hold>& holds = state_.clients.at(client).holds;
  const auto collect = [&](const Hold& hold) {
    const shared::HoldWord seen = ledger.read(hold.id);
    if (seen.state != HoldState::cached) revoke(client, hold.id, seen);
  };

  shared::LedgerHeader& header = ledger.header();
  const std::uint32_t put = header.ring_put.load(std::memory_order_acquire);
  const std::uint32_t backlog = std::min(put - header.ring_taken.load(std::memory_order_relaxed), shared::kRingSize);
  for (std::uint32_t at = put - backlog; at != put; ++at) {
    const std::uint32_t slot = header.ring[at % shared::kRingSize].load(std::memory_order_relaxed);
    if (slot < holds.size() && holds[slot].live()) collect(holds[slot]);
  }
  if (backlog != 0) header.ring_taken.store(put, std::memory_order_release);
  if (header.ring_overflowed.load() != 0 && header.ring_overflowed.exchange(0) != 0) for_each_hold(client, collect);
}

// The caller's own releases were collected when its request came, and the holds that the request names must stay.
void Broker::collect_releases_on(BufferId buffer, ClientId caller) {
  const auto& holds = state_.buffers.at(buffer).holds;
  for (const auto& [client, hold] : std::vector(holds.begin(), holds.end())) {
    if (client != caller) revoke(client, hold, ledgers_.at(client).read(hold));
  }
}

// `visit` may end the hold that it is given, but must not add one to this client.
void Broker::for_each_hold(ClientId client, const std::function<void(const Hold&)>& visit) {
  for (const Hold& hold : state_.clients.at(client).holds) {
    if (hold.live()) visit(Hold(hold));
  }
}

Broker::Outcome Broker::serve(Call& call, const wire::Open& open) {
  return wire::Opened{describe(hold_of(call, open.hold))};
}

Broker::Outcome Broker::serve(Call& call, const wire::CountHolders& count) {
  const BufferId id = hold_of(call, count.hold).part.buffer;
  collect_releases_on(id, call.client);
  pin_loans_on(id);
  const Buffer& buffer = state_.buffers.at(id);
  wire::Holders holders{.others = buffer.daemon_refs - pins_taken_by(call.client, id)};
  ClientId previous = 0;
  for (const auto& [client, hold] : buffer.holds) {
    if (client != call.client && client != previous) ++holders.others;
    if (client == call.client && hold != count.hold) holders.own.push_back(hold);
    previous = client;
  }
  // Only this client can share it again, so it need not ask until it has.
  const shared::Ledger ledger = ledgers_.at(call.client);
  if (holders == wire::Holders{} && !ledger.read(count.hold).has(shared::kLent))
    ledger.clear_flags(count.hold, shared::kElsewhere);
  return holders;
}

Broker::Outcome Broker::serve(Call& call, const wire::Reclaim& reclaim) {
  const Hold& hold = hold_of(call, reclaim.hold);
  const Buffer& buffer = state_.buffers.at(hold.part.buffer);
  require(call, Right::write, buffer.pool);
  pin_loans_on(hold.part.buffer);
  std::ignore = hold_of(call, reclaim.hold);  // That has ended it if the client had released it meanwhile.
  if (buffer.daemon_refs == 0 && buffer.holds.size() == 1) {
    if (!hold.part.writable) commit(HoldChanged{call.client, reclaim.hold, true});
    ledgers_.at(call.client).clear_flags(reclaim.hold, shared::kElsewhere | shared::kLent);
    return wire::Done{};
  }
  if (!expired(call, reclaim.timeout)) {
    return Wait{{Topic::Kind::sole_holder, hold.part.buffer}, later_by(call.since, reclaim.timeout)};
  }
  fail(Code::timeout, "the buffer is still held by ",
       buffer.daemon_refs > 0 ? "a name, a ticket, a message or a tensor whose gradient it is"
                              : "a client that got or claimed it, or a forked child");
}

}  // namespace tensord::broker
