#include "broker/lifetime/borrowing.hpp"

#include <algorithm>

#include "base/fail.hpp"
#include "wire/limits.hpp"

namespace tensord::broker {
namespace {

// The buffer may have gone further on loan, so the hold counts as lent from the start.
constexpr std::uint64_t kBorrowedFlags = shared::kElsewhere | shared::kWatched | shared::kLent;

}  // namespace

bool Borrowing::is_on_loan_to(const Call& call, LaneId lane, BufferId buffer) const {
  const bool borrows = context_.channels().by_lender.contains({call.client, ChannelState::reverse(lane)});
  if (!borrows || !tracer_.on_loan(lane, buffer)) return false;
  access_.require(call, Right::read, context_.buffer(buffer).pool);
  return true;
}

Outcome Borrowing::serve(Call& call, const wire::Inspect& inspect) {
  if (!is_on_loan_to(call, inspect.lane, inspect.buffer)) {
    fail(Code::not_found, "buffer ", inspect.buffer, " is not on loan to this client");
  }
  holds_.note_mapped(call.client, inspect.buffer);
  wire::Grant grant = holds_.describe(Hold{.part = {inspect.buffer}});
  grant.frozen = true;
  return wire::Inspected{grant, inspect.again};
}

Outcome Borrowing::serve(Call& call, const wire::Borrow& borrow) {
  if (borrow.buffers.size() > wire::kMaxBorrowed) {
    fail(Code::invalid_argument, "borrow at most ", wire::kMaxBorrowed, " at once");
  }
  limits_.require_within_limits(call, {.holds = borrow.buffers.size()});
  std::vector<bool> lent;
  lent.reserve(borrow.buffers.size());
  for (const BufferId buffer : borrow.buffers) lent.push_back(is_on_loan_to(call, borrow.lane, buffer));

  wire::Grants grants{std::vector<wire::Grant>(lent.size())};
  for (std::size_t index = 0; index < lent.size(); ++index) {
    if (!lent[index]) continue;
    holds_.mark_all_shared(borrow.buffers[index]);
    grants.grants[index] = holds_.grant(call.client, {borrow.buffers[index]});
    context_.ledger(call.client).set_flags(grants.grants[index].hold, kBorrowedFlags);
  }
  // A lender that only caches the buffer can no longer reuse it, and may be asleep.
  for (std::size_t index = 0; index < lent.size(); ++index) {
    if (lent[index]) holds_.collect_releases_on(borrow.buffers[index], 0);
  }
  return grants;
}

void Borrowing::inherit(ClientId parent, ClientId child, const wire::Fork& fork) {
  // No further than the parent's own slots reach, or one Fork could make the daemon keep a whole table.
  const std::uint64_t first = shared::slot_of(fork.first_loan);
  if (first > context_.client(parent).holds.size() || first + 2 * std::uint64_t{fork.loans} > shared::kSlots) return;
  const shared::Ledger ledger = context_.ledger(child);
  const std::vector<LaneId> lanes = context_.channels().lanes_borrowed_by(parent);
  const auto may_inherit = [&](BufferId id) {
    const auto& buffers = context_.state().buffers;
    const auto buffer = buffers.find(id);
    if (buffer == buffers.end() || !access_.may(context_.peer_of(parent), Right::read, buffer->second.pool))
      return false;
    return !values_under(buffer->second.holds, parent).empty() ||
           std::ranges::any_of(lanes, [&](LaneId lane) { return tracer_.on_loan(lane, id); });
  };

  std::set<BufferId> inherited;
  for (HoldId hold = fork.first_loan; hold != fork.first_loan + fork.loans; ++hold) {
    const std::vector<Hold>& holds = context_.client(child).holds;
    const std::uint32_t slot = shared::slot_of(hold);
    if (hold < shared::kSlots || (slot < holds.size() && holds[slot].live())) continue;
    // The parent has listed the buffers' ids in the entries after those of the holds.
    const BufferId buffer = ledger.entry(hold + fork.loans).length.load(std::memory_order_relaxed);
    if (ledger.read(hold).state == shared::HoldState::gone || !may_inherit(buffer)) continue;
    holds_.mark_all_shared(buffer);
    ledger.set_flags(hold, kBorrowedFlags);
    holds_.add(child, hold, {buffer});
    inherited.insert(buffer);
  }
  for (const BufferId buffer : inherited) holds_.collect_releases_on(buffer, child);
}

}  // namespace tensord::broker
