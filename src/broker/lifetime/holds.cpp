#include "broker/lifetime/holds.hpp"

#include <algorithm>

#include "base/fail.hpp"
#include "broker/lifetime/loans.hpp"

namespace tensord::broker {

using shared::HoldState;

Outcome Holds::serve(Call& call, const wire::Open& open) const {
  return wire::Opened{describe(hold_of(call, open.hold))};
}

void Holds::serve(ClientId client, const wire::Release& released) {
  for (const HoldId hold : released.holds) release(client, hold);
}

const Hold& Holds::hold_of(const Call& call, HoldId hold) const {
  const Hold* found = context_.client(call.client).find_hold(hold);
  if (found == nullptr) fail(Code::invalid_argument, "this client has no hold ", hold, "; was it released?");
  return *found;
}

wire::Grant Holds::describe(const Hold& hold) const {
  const Buffer& buffer = context_.buffer(hold.part.buffer);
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

wire::Grant Holds::grant(ClientId client, Part part) {
  const Buffer& buffer = context_.buffer(part.buffer);
  const Hold hold{context_.client(client).next_hold(), part};
  const bool wanted =
      context_.waits().any({Topic::Kind::room, buffer.pool}) || context_.config(buffer.pool).traits.foreign;
  context_.ledger(client).grant(
      hold.id, buffer.length,
      shared::kTouched | (buffer.daemon_refs > 0 ? shared::kElsewhere : 0) | (wanted ? shared::kWatched : 0));
  add(client, hold.id, part);
  return describe(hold);
}

void Holds::add(ClientId client, HoldId hold, Part part) {
  note_mapped(client, part.buffer);
  context_.commit(HoldAdded{client, hold, part, context_.now()});
}

// A client without the feature page-locks whole segments, and says nothing.
void Holds::note_mapped(ClientId client, BufferId buffer) {
  if (context_.client(client).knows_sparse) return;
  const SegmentId id = context_.buffer(buffer).place.segment;
  const Segment& segment = context_.segment(id);
  if (segment.sparse && !segment.lockers.contains(client)) context_.commit(SegmentLocked{id, client, false});
}

void Holds::mark_shared(ClientId client, HoldId hold) {
  const shared::Ledger ledger = context_.ledger(client);
  const shared::HoldWord seen = ledger.set_flags(hold, shared::kElsewhere);
  const auto [id, writable] = context_.client(client).find_hold(hold)->part;
  // Sending froze it, and only now is there anyone to tell.
  if (writable && seen.has(shared::kLent)) context_.commit(HoldChanged{client, hold, false});
  // A sole writer may have reused the buffer from its cache for another length.
  const Buffer& buffer = context_.buffer(id);
  if (!writable || buffer.holds.size() > 1 || buffer.daemon_refs > context_.channels().takeovers_on(id).size()) return;
  const std::uint64_t length = std::min(ledger.entry(hold).length.load(std::memory_order_relaxed), buffer.size);
  if (length != buffer.length) context_.commit(LengthChanged{id, length});
}

void Holds::mark_all_shared(BufferId buffer) {
  for (const auto& [client, hold] : context_.buffer(buffer).holds) {
    mark_shared(client, hold);
    context_.ledger(client).set_flags(hold, shared::kWatched);
  }
}

void Holds::watch(ClientId client, HoldId hold) {
  shared::HoldWord seen = context_.ledger(client).set_flags(hold, shared::kWatched);
  seen.flags |= shared::kWatched;
  revoke(client, hold, seen);
}

bool Holds::revoke(ClientId client, HoldId hold, shared::HoldWord seen) {
  const shared::Ledger ledger = context_.ledger(client);
  if (seen.state == HoldState::in_use || !ledger.revoke(hold, seen)) return false;
  if (seen.state == HoldState::cached) {
    ledger.header().revocations.fetch_add(1, std::memory_order_release);
    // The client counted it as returned when it cached it, and freeing it will count it again.
    const Buffer& buffer = context_.buffer(context_.client(client).find_hold(hold)->part.buffer);
    if (buffer.daemon_refs == 0 && buffer.holds.size() == 1 && !context_.segment(buffer.place.segment).tainted) {
      --context_.counters().pools[buffer.pool].returned;
    }
  }
  drop(client, hold, seen);
  return true;
}

void Holds::release(ClientId client, HoldId hold) {
  if (context_.client(client).find_hold(hold) == nullptr) return;
  const shared::Ledger ledger = context_.ledger(client);
  const shared::HoldWord seen = ledger.read(hold);
  ledger.erase(hold);
  drop(client, hold, seen);
}

// `last` is what its word said when it ended.
void Holds::drop(ClientId client, HoldId hold, shared::HoldWord last) {
  const BufferId id = context_.client(client).find_hold(hold)->part.buffer;
  if (is_lent(last)) loans_.take_over_from(client, id);
  context_.commit(HoldDropped{client, hold});
  if (last.has(shared::kLent)) loans_.move_charge_to_a_keeper(id);
  const Buffer& buffer = context_.buffer(id);
  if (buffer.daemon_refs > 0) return;
  if (buffer.holds.empty()) unheld_.push_back(id);
  if (buffer.holds.size() <= 1) context_.waits().wake({Topic::Kind::sole_holder, id});
}

void Holds::collect_releases(ClientId client) {
  const shared::Ledger ledger = context_.ledger(client);
  const Client& holder = context_.client(client);
  const auto collect = [&](const Hold& hold) {
    const shared::HoldWord seen = ledger.read(hold.id);
    if (seen.state != HoldState::cached) revoke(client, hold.id, seen);
  };

  shared::LedgerHeader& header = ledger.header();
  const std::uint32_t put = header.ring_put.load(std::memory_order_acquire);
  const std::uint32_t backlog = std::min(put - header.ring_taken.load(std::memory_order_relaxed), shared::kRingSize);
  for (std::uint32_t at = put - backlog; at != put; ++at) {
    const std::uint32_t slot = header.ring[at % shared::kRingSize].load(std::memory_order_relaxed);
    if (slot < holder.holds.size() && holder.holds[slot].live()) collect(holder.holds[slot]);
  }
  if (backlog != 0) header.ring_taken.store(put, std::memory_order_release);
  if (header.ring_overflowed.load() != 0 && header.ring_overflowed.exchange(0) != 0) holder.for_each_hold(collect);
}

// The caller's own releases were collected when its request came, and the holds that the request names must stay.
void Holds::collect_releases_on(BufferId buffer, ClientId caller) {
  const auto& holds = context_.buffer(buffer).holds;
  for (const auto& [client, hold] : std::vector(holds.begin(), holds.end())) {
    if (client != caller) revoke(client, hold, context_.ledger(client).read(hold));
  }
}

void Holds::daemon_refs_dropped(const StoredValue& value) {
  for (const Part& part : distinct_parts(value)) {
    const Buffer& buffer = context_.buffer(part.buffer);
    if (buffer.daemon_refs > 0) continue;
    if (buffer.holds.empty()) unheld_.push_back(part.buffer);
    for (const auto& [client, hold] : std::vector(buffer.holds.begin(), buffer.holds.end())) watch(client, hold);
    context_.waits().wake({Topic::Kind::sole_holder, part.buffer});
  }
}

void Holds::name_dropped(const std::string& name, std::uint64_t revision, const StoredValue& value) {
  // Nobody is charged for them, and a snapshot sets them all aside at once.
  constexpr std::size_t kMostFormerNames = 16384;
  daemon_refs_dropped(value);
  const State& state = context_.state();
  std::uint64_t pools = 0;
  for (const Part& part : value.parts) {
    const Buffer& buffer = context_.buffer(part.buffer);
    if (buffer.daemon_refs > 0 || buffer.holds.empty() || state.former_names.size() >= kMostFormerNames) continue;
    if (pools == 0) pools = state.pools_of(value);
    context_.commit(FormerNameSet{part.buffer, {name, revision, pools}});
  }
}

}  // namespace tensord::broker
