#include "broker/links/loan_tracer.hpp"

#include <algorithm>

namespace tensord::broker {

bool LoanTracer::on_loan(LaneId lane, BufferId id) const {
  if (!context_.state().buffers.contains(id)) return false;
  const ChannelState& channels = context_.channels();
  const std::vector<Takeover> takeovers = channels.takeovers_on(id);
  std::set<ClientId> asked;
  for (std::vector<LaneId> open{lane}; !open.empty();) {
    const LaneId next = open.back();
    open.pop_back();
    if (std::ranges::any_of(takeovers, [&](const Takeover& takeover) { return takeover.lane == next; })) return true;
    if (channels.is_closed(next)) continue;
    bool named = false;
    memory_.for_each_loan(next, [&](auto /*index*/, const shared::LoanCopy& loan) { named |= lends(loan, id); });
    const ClientId lender = channels.lender(next).client;
    if (!named || !asked.insert(lender).second) continue;
    if (has_lent_hold(lender, id)) return true;
    for (const LaneId before : channels.lanes_borrowed_by(lender)) open.push_back(before);
  }
  return false;
}

bool LoanTracer::has_lent_hold(ClientId client, BufferId buffer) const {
  return std::ranges::any_of(values_under(context_.buffer(buffer).holds, client),
                             [&](HoldId hold) { return is_lent(context_.ledger(client).read(hold)); });
}

std::uint64_t LoanTracer::takeovers_received_by(ClientId client, BufferId buffer) const {
  const ChannelState& channels = context_.channels();
  return std::ranges::count_if(channels.takeovers_on(buffer), [&](const Takeover& takeover) {
    const std::optional<shared::Lane> lane = memory_.lane(takeover.lane);
    return lane && channels.borrower(takeover.lane).client == client &&
           channels.takeovers.at(takeover) <= lane->header->passed.load();
  });
}

std::set<BufferId> LoanTracer::buffers_on_loan(std::optional<ClientId> borrower) const {
  const ChannelState& channels = context_.channels();
  std::vector<LaneId> lanes;
  if (borrower) {
    lanes = channels.lanes_borrowed_by(*borrower);
  } else {
    for (const auto& entry : channels.by_lender) lanes.push_back(entry.second);
  }
  std::set<BufferId> buffers;
  for (const LaneId lane : lanes) {
    for (const auto& entry : channels.takeovers_in(lane)) buffers.insert(entry.first.buffer);
    if (channels.is_closed(lane)) continue;
    memory_.for_each_loan(lane, [&](auto /*index*/, const shared::LoanCopy& loan) {
      if (loan.word.state() != shared::LoanState::out) return;
      for (const BufferId buffer : loan.buffers()) {
        if (context_.state().buffers.contains(buffer)) buffers.insert(buffer);
      }
    });
  }
  return buffers;
}

}  // namespace tensord::broker
