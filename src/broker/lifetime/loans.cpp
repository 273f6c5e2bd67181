#include "broker/lifetime/loans.hpp"

#include <algorithm>

namespace tensord::broker {

using shared::LoanCopy;
using shared::LoanState;

void Loans::take_over(const Takeover& takeover, std::uint64_t position) {
  const auto& takeovers = context_.channels().takeovers;
  const auto existing = takeovers.find(takeover);
  if (existing != takeovers.end() && existing->second == position) return;
  const LoanState state = memory_.lane(takeover.lane)->loans[takeover.loan].take_over().state_at(position);
  if (state == LoanState::returned) return;
  holds_.mark_all_shared(takeover.buffer);
  context_.commit(LoanPinned{takeover, position});
  if (state == LoanState::relayed) check_later(takeover.lane);
}

void Loans::take_over_from(ClientId lender, BufferId buffer) {
  for (const LaneId lane : context_.channels().lanes_lent_by(lender)) {
    if (context_.channels().is_closed(lane)) continue;
    memory_.for_each_loan(lane, [&](std::uint32_t index, const LoanCopy& loan) {
      if (lends(loan, buffer)) take_over({lane, index, buffer}, loan.word.position());
    });
  }
}

void Loans::take_over_in(LaneId lane, std::uint64_t last_position) {
  const ClientId lender = context_.channels().lender(lane).client;
  memory_.for_each_loan(lane, [&](std::uint32_t index, const LoanCopy& loan) {
    if (loan.word.position() > last_position) return;
    for (const BufferId buffer : loan.buffers()) {
      if (!context_.state().buffers.contains(buffer)) continue;
      if (tracer_.has_lent_hold(lender, buffer) || tracer_.on_loan(lane, buffer)) {
        take_over({lane, index, buffer}, loan.word.position());
      }
    }
  });
}

void Loans::take_over_all_of(BufferId buffer) {
  if (context_.channels().links.empty()) return;
  for (const auto& [client, hold] : context_.buffer(buffer).holds) {
    if (is_lent(context_.ledger(client).read(hold))) take_over_from(client, buffer);
  }
  for (const Takeover& takeover : context_.channels().takeovers_on(buffer)) check_later(takeover.lane);
  collect_returns();
}

void Loans::end_takeover(const Takeover& takeover) {
  context_.commit(LoanUnpinned{takeover});
  holds_.daemon_refs_dropped({{{takeover.buffer}}});
  move_charge_to_a_keeper(takeover.buffer);
}

// The borrower keeps the loan only for those further on, and may be asleep when they let go.
void Loans::end_relay(LaneId lane, std::uint32_t loan, std::uint64_t position) {
  const LoanCopy copy = memory_.lane(lane)->loans[loan].copy();
  if (copy.word.state_at(position) != LoanState::relayed) return;
  for (const BufferId buffer : copy.buffers()) {
    if (tracer_.on_loan(lane, buffer)) take_over_from(context_.channels().borrower(lane).client, buffer);
  }
  relays_ended_.emplace_back(lane, loan, copy.word);
}

void Loans::move_charge_to_a_keeper(BufferId id) {
  const Buffer& buffer = context_.buffer(id);
  const std::vector<Takeover> takeovers = context_.channels().takeovers_on(id);
  if (buffer.daemon_refs > takeovers.size()) return;
  std::vector<Uid> keepers;
  keepers.reserve(buffer.holds.size() + takeovers.size());
  for (const auto& entry : buffer.holds) keepers.push_back(context_.peer_of(entry.first).uid);
  for (const Takeover& takeover : takeovers) {
    keepers.push_back(context_.peer_of(context_.channels().borrower(takeover.lane).client).uid);
  }
  if (keepers.empty() || std::count(keepers.begin(), keepers.end(), buffer.charged_to) != 0) return;
  context_.commit(BufferRecharged{id, keepers.front()});
  context_.waits().wake({Topic::Kind::room, buffer.pool});
}

void Loans::check_later_for(ClientId client) {
  const ChannelState& channels = context_.channels();
  for (const LaneId lane : channels.lanes_lent_by(client)) {
    if (channels.has_takeovers(shared::link_of(lane))) lanes_to_check_.insert({lane, ChannelState::reverse(lane)});
  }
}

void Loans::check_all_later() {
  const auto& takeovers = context_.channels().takeovers;
  for (auto at = takeovers.begin(); at != takeovers.end(); at = takeovers.lower_bound({at->first.lane + 1})) {
    check_later(at->first.lane);
  }
}

void Loans::collect_returns_in(LaneId id) {
  if (!context_.channels().links.contains(shared::link_of(id))) return;
  const std::optional<shared::Lane> lane = memory_.lane(id);
  for (const auto& [takeover, position] : context_.channels().takeovers_in(id)) {
    const LoanState state = lane ? lane->loans[takeover.loan].word().state_at(position) : LoanState::out;
    if (state == LoanState::relayed) end_relay(id, takeover.loan, position);
    if (state != LoanState::out) end_takeover(takeover);
  }
  remove_link_if_done(shared::link_of(id));
}

void Loans::remove_link_if_done(LinkId id) {
  if (!context_.channels().links.at(id).closed() || context_.channels().has_takeovers(id)) return;
  counts_.keep_those_of(id);
  memory_.detach(id);
  context_.commit(LinkRemoved{id});
}

void Loans::publish() {
  for (const auto& [lane, loan, seen] : std::exchange(relays_ended_, {})) {
    if (const std::optional<shared::Lane> found = memory_.lane(lane)) found->loans[loan].end_relay(seen);
  }
}

}  // namespace tensord::broker
