// Messages lend buffers without the daemon, which looks at a loan only when its lender may stop keeping the buffer
// alive: when a lent hold ends, when a link closes, or when someone asks who holds the buffer. It then pins the loan.
// A pin is an anchor, and the buffer is from then on shared in the ordinary way.

#include <algorithm>

#include "base/fail.hpp"
#include "broker/broker.hpp"
#include "wire/limits.hpp"

namespace tensord::broker {

using shared::LoanCopy;
using shared::LoanState;

namespace {

bool names(const LoanCopy& loan, BufferId buffer) {
  return std::find(loan.buffers().begin(), loan.buffers().end(), buffer) != loan.buffers().end();
}

}  // namespace

std::optional<shared::Lane> Broker::lane_of(LaneId lane) const {
  const auto found = link_memory_.find(shared::link_of(lane));
  if (found == link_memory_.end()) return std::nullopt;
  return found->second.lane(shared::lender_of(lane));
}

// A lender that died between writing a loan and publishing its message has lent nothing.
void Broker::for_each_loan(LaneId id, const LoanVisitor& visit) const {
  const std::optional<shared::Lane> lane = lane_of(id);
  if (!lane) return;
  const std::uint64_t used = std::min<std::uint64_t>(lane->header->loans_used.load(), lane->loans.size());
  for (std::uint32_t index = 0; index < used; ++index) {
    const LoanCopy loan = lane->loans[index].copy();
    if (loan.parts != 0 && lane->published(loan.word.position())) visit(*lane, index, loan);
  }
}

// A word that is gone was erased by a daemon that died before it could record that.
bool Broker::is_lent(shared::HoldWord word) { return word.has(shared::kLent) || word.state == shared::HoldState::gone; }

// Whether the lane has a loan of the buffer that goes back, perhaps through others, to a pin or a lent hold.
bool Broker::on_loan(LaneId lane, BufferId id) const {
  const auto buffer = state_.buffers.find(id);
  if (buffer == state_.buffers.end()) return false;
  const ChannelState& channels = state_.channels;
  const std::vector<Takeover> pins = channels.takeovers_on(id);
  std::set<ClientId> asked;
  for (std::vector<LaneId> open{lane}; !open.empty();) {
    const LaneId next = open.back();
    open.pop_back();
    if (std::any_of(pins.begin(), pins.end(), [&](const Takeover& pin) { return pin.lane == next; })) return true;
    if (channels.links.at(shared::link_of(next)).closed()) continue;
    bool named = false;
    for_each_loan(next, [&](const auto& /*lane*/, auto /*index*/, const LoanCopy& loan) { named |= names(loan, id); });
    const ClientId lender = channels.lender(next).client;
    if (!named || !asked.insert(lender).second) continue;
    if (has_lent_hold(lender, id)) return true;
    for (const LaneId before : channels.lanes_borrowed_by(lender)) open.push_back(before);
  }
  return false;
}

bool Broker::has_lent_hold(ClientId client, BufferId buffer) const {
  const std::vector<HoldId> holds = values_under(state_.buffers.at(buffer).holds, client);
  return std::any_of(holds.begin(), holds.end(), [&](HoldId hold) { return is_lent(ledgers_.at(client).read(hold)); });
}

// Comes before a pin or a borrower's hold. It also stops the buffer's reuse from a cache.
void Broker::mark_all_shared(BufferId buffer) {
  for (const auto& [client, hold] : state_.buffers.at(buffer).holds) {
    mark_shared(client, hold);
    ledgers_.at(client).set_flags(hold, shared::kWatched);
  }
}

void Broker::pin(const Takeover& pin, std::uint64_t position) {
  const auto existing = state_.channels.takeovers.find(pin);
  if (existing != state_.channels.takeovers.end() && existing->second == position) return;
  const LoanState state = lane_of(pin.lane)->loans[pin.loan].take_over().state_at(position);
  if (state == LoanState::returned) return;
  mark_all_shared(pin.buffer);
  commit(LoanPinned{pin, position});
  if (state == LoanState::relayed) lanes_to_sweep_.insert(pin.lane);
}

void Broker::unpin(const Takeover& pin) {
  commit(LoanUnpinned{pin});
  unanchored({{{pin.buffer}}});
  recharge(pin.buffer);
}

// The caller knows that the lender has the buffer.
void Broker::pin_loans_of(ClientId lender, BufferId buffer) {
  for (const LaneId lane : state_.channels.lanes_lent_by(lender)) {
    if (state_.channels.links.at(shared::link_of(lane)).closed()) continue;
    for_each_loan(lane, [&](const auto& /*lane*/, std::uint32_t index, const LoanCopy& loan) {
      if (names(loan, buffer)) pin({lane, index, buffer}, loan.word.position());
    });
  }
}

void Broker::pin_loans_in(LaneId lane, std::uint64_t last_position) {
  const ClientId lender = state_.channels.lender(lane).client;
  for_each_loan(lane, [&](const auto& /*lane*/, std::uint32_t index, const LoanCopy& loan) {
    if (loan.word.position() > last_position) return;
    for (const BufferId buffer : loan.buffers()) {
      if (!state_.buffers.contains(buffer)) continue;
      if (has_lent_hold(lender, buffer) || on_loan(lane, buffer)) pin({lane, index, buffer}, loan.word.position());
    }
  });
}

// Afterwards the buffer's anchors tell whether it is on loan.
void Broker::pin_loans_on(BufferId buffer) {
  if (state_.channels.links.empty()) return;
  for (const auto& [client, hold] : state_.buffers.at(buffer).holds) {
    if (is_lent(ledgers_.at(client).read(hold))) pin_loans_of(client, buffer);
  }
  for (const Takeover& pin : state_.channels.takeovers_on(buffer)) lanes_to_sweep_.insert(pin.lane);
  sweep_lanes();
}

void Broker::collect_returns(ClientId client) {
  for (const LaneId lane : state_.channels.lanes_lent_by(client)) {
    if (state_.channels.has_takeovers(shared::link_of(lane)))
      lanes_to_sweep_.insert({lane, ChannelState::reverse(lane)});
  }
}

void Broker::collect_all_returns() {
  const auto& pins = state_.channels.takeovers;
  for (auto at = pins.begin(); at != pins.end(); at = pins.lower_bound({at->first.lane + 1})) {
    lanes_to_sweep_.insert(at->first.lane);
  }
}

void Broker::sweep_lanes() {
  while (!lanes_to_sweep_.empty()) {
    const LaneId id = lanes_to_sweep_.extract(lanes_to_sweep_.begin()).value();
    if (!state_.channels.links.contains(shared::link_of(id))) continue;
    const std::optional<shared::Lane> lane = lane_of(id);
    for (const auto& [pin, position] : state_.channels.takeovers_in(id)) {
      const LoanState state = lane ? lane->loans[pin.loan].word().state_at(position) : LoanState::out;
      if (state == LoanState::relayed) end_relay(id, pin.loan, position);
      if (state != LoanState::out) unpin(pin);
    }
    remove_link_if_done(shared::link_of(id));
  }
}

// The borrower keeps the loan only for those further on, and may be asleep when they let go.
void Broker::end_relay(LaneId lane, std::uint32_t loan, std::uint64_t position) {
  const LoanCopy copy = lane_of(lane)->loans[loan].copy();
  if (copy.word.state_at(position) != LoanState::relayed) return;
  for (const BufferId buffer : copy.buffers()) {
    if (on_loan(lane, buffer)) pin_loans_of(state_.channels.borrower(lane).client, buffer);
  }
  relays_ended_.emplace_back(lane, loan, copy.word);
}

void Broker::recharge(BufferId id) {
  const Buffer& buffer = state_.buffers.at(id);
  const std::vector<Takeover> pins = state_.channels.takeovers_on(id);
  if (buffer.daemon_refs > pins.size()) return;
  std::vector<Uid> keepers;
  keepers.reserve(buffer.holds.size() + pins.size());
  for (const auto& entry : buffer.holds) keepers.push_back(peer_of(entry.first).uid);
  for (const Takeover& pin : pins) keepers.push_back(peer_of(state_.channels.borrower(pin.lane).client).uid);
  if (keepers.empty() || std::count(keepers.begin(), keepers.end(), buffer.charged_to) != 0) return;
  commit(BufferRecharged{id, keepers.front()});
  waits_.wake({Topic::Kind::room, buffer.pool});
}

std::set<BufferId> Broker::buffers_on_loan(std::optional<ClientId> borrower) const {
  std::vector<LaneId> lanes;
  if (borrower) {
    lanes = state_.channels.lanes_borrowed_by(*borrower);
  } else {
    for (const auto& entry : state_.channels.by_lender) lanes.push_back(entry.second);
  }
  std::set<BufferId> buffers;
  for (const LaneId lane : lanes) {
    for (const auto& entry : state_.channels.takeovers_in(lane)) buffers.insert(entry.first.buffer);
    if (state_.channels.links.at(shared::link_of(lane)).closed()) continue;
    for_each_loan(lane, [&](const auto& /*lane*/, auto /*index*/, const LoanCopy& loan) {
      for (const BufferId buffer : loan.buffers()) {
        if (loan.word.state() == LoanState::out && state_.buffers.contains(buffer)) buffers.insert(buffer);
      }
    });
  }
  return buffers;
}

// What a client has taken it counts itself, by its handles.
std::uint64_t Broker::pins_taken_by(ClientId client, BufferId buffer) const {
  const std::vector<Takeover> pins = state_.channels.takeovers_on(buffer);
  return std::count_if(pins.begin(), pins.end(), [&](const Takeover& pin) {
    const std::optional<shared::Lane> lane = lane_of(pin.lane);
    return lane && state_.channels.borrower(pin.lane).client == client &&
           state_.channels.takeovers.at(pin) <= lane->header->passed.load();
  });
}

bool Broker::is_on_loan_to(const Call& call, LaneId lane, BufferId buffer) const {
  if (!state_.channels.by_lender.contains({call.client, ChannelState::reverse(lane)}) || !on_loan(lane, buffer)) {
    return false;
  }
  require(call, Right::read, state_.buffers.at(buffer).pool);
  return true;
}

Broker::Outcome Broker::serve(Call& call, const wire::Inspect& inspect) {
  if (!is_on_loan_to(call, inspect.lane, inspect.buffer)) {
    fail(Code::not_found, "buffer ", inspect.buffer, " is not on loan to this client");
  }
  wire::Grant grant = describe(Hold{.part = {inspect.buffer}});
  grant.frozen = true;
  return wire::Inspected{grant, inspect.again};
}

Broker::Outcome Broker::serve(Call& call, const wire::Borrow& borrow) {
  if (borrow.buffers.size() > wire::kMaxBorrowed)
    fail(Code::invalid_argument, "borrow at most ", wire::kMaxBorrowed, " at once");
  charge(call, {.holds = borrow.buffers.size()});
  std::vector<bool> lent;
  lent.reserve(borrow.buffers.size());
  for (const BufferId buffer : borrow.buffers) lent.push_back(is_on_loan_to(call, borrow.lane, buffer));

  wire::Grants grants{std::vector<wire::Grant>(lent.size())};
  for (std::size_t index = 0; index < lent.size(); ++index) {
    if (!lent[index]) continue;
    mark_all_shared(borrow.buffers[index]);
    grants.grants[index] = grant(call.client, {borrow.buffers[index]});
    ledgers_.at(call.client)
        .set_flags(grants.grants[index].hold, shared::kElsewhere | shared::kWatched | shared::kLent);
  }
  // A lender that only caches the buffer can no longer reuse it, and may be asleep.
  for (std::size_t index = 0; index < lent.size(); ++index) {
    if (lent[index]) collect_releases_on(borrow.buffers[index], 0);
  }
  return grants;
}

// As if the parent had borrowed them just before.
void Broker::inherit_loans(ClientId parent, ClientId child, const wire::Fork& fork) {
  // No further than the parent's own slots reach, or one Fork could make the daemon keep a whole table.
  const std::uint64_t first = shared::slot_of(fork.first_loan);
  if (first > state_.clients.at(parent).holds.size() || first + 2 * std::uint64_t{fork.loans} > shared::kSlots) return;
  const shared::Ledger ledger = ledgers_.at(child);
  const std::vector<LaneId> lanes = state_.channels.lanes_borrowed_by(parent);
  const auto may_inherit = [&](BufferId id) {
    const auto buffer = state_.buffers.find(id);
    if (buffer == state_.buffers.end() || !may(peer_of(parent), Right::read, buffer->second.pool)) return false;
    return !values_under(buffer->second.holds, parent).empty() ||
           std::ranges::any_of(lanes, [&](LaneId lane) { return on_loan(lane, id); });
  };

  std::set<BufferId> inherited;
  for (HoldId hold = fork.first_loan; hold != fork.first_loan + fork.loans; ++hold) {
    const std::vector<Hold>& holds = state_.clients.at(child).holds;
    const std::uint32_t slot = shared::slot_of(hold);
    if (hold < shared::kSlots || (slot < holds.size() && holds[slot].live())) continue;
    const BufferId buffer = ledger.entry(hold + fork.loans).length.load(std::memory_order_relaxed);
    if (ledger.read(hold).state == shared::HoldState::gone || !may_inherit(buffer)) continue;
    mark_all_shared(buffer);
    ledger.set_flags(hold, shared::kElsewhere | shared::kWatched | shared::kLent);
    commit(HoldAdded{child, hold, {buffer}});
    inherited.insert(buffer);
  }
  for (const BufferId buffer : inherited) collect_releases_on(buffer, child);
}

}  // namespace tensord::broker
