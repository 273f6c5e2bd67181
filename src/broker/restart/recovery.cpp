#include "broker/restart/recovery.hpp"

#include <algorithm>
#include <functional>

namespace tensord::broker {

void Recovery::restore(State state, const RecoveredResources& resources) {
  context_.restore(std::move(state), resources.ledgers);
  // Before any hold ends, since its loans may have to be taken over.
  for (const auto& [link, memory] : resources.links) channels_.attach_link(link, memory);
  end_work_in_memory();
  for (const SegmentId segment : resources.lost) {
    if (context_.state().segments.contains(segment)) segments_.taint(segment);
  }
  for (const SegmentId segment : resources.in_doubt) segments_.taint(segment);
  for (const auto& entry : context_.state().clients) inheritance_.finish_with(entry.first);
  for (const auto& entry : context_.state().clients) reconcile_holds(entry.first);
  reconcile_loans();
  if (!resources.lost.empty()) remove_values_in(resources.lost);
}

// Nobody knows how far the previous daemon's workers had got.
void Recovery::end_work_in_memory() {
  const State& state = context_.state();
  while (!state.disks.fetches.empty()) fetches_.abandon(state.disks.fetches.begin()->first);
  for (const PoolUsage& usage : state.pools) {
    while (!usage.sparse.pending.empty()) {
      const auto [id, range] = *usage.sparse.pending.begin();
      segments_.failed(range.place.segment, id, {});
    }
  }
}

void Recovery::sort_empty_segments(const std::set<SegmentId>& lost) {
  for (const auto& [id, segment] : std::map(context_.state().segments)) {
    if (segment.buffers > 0) continue;
    const PoolConfig& config = context_.config(segment.pool);
    if (!segment.committed || lost.contains(id) || config.traits.foreign ||
        context_.usage(segment.pool).reserved > config.capacity) {
      segments_.retire(id);
    } else {
      segments_.note_free(id);
    }
  }
  for (PoolId pool = 0; pool < context_.pool_count(); ++pool) {
    if (context_.usage(pool).reserved > context_.config(pool).capacity) segments_.retire_unused(pool);
  }
  if (!context_.state().segments.empty()) segments_.start_aging();
}

void Recovery::reconcile_holds(ClientId client) {
  const shared::Ledger ledger = context_.ledger(client);
  ledger.header().lock_token.store(context_.client(client).lock_token, std::memory_order_release);
  context_.client(client).for_each_hold([&](const Hold& hold) {
    const Buffer& buffer = context_.buffer(hold.part.buffer);
    const PoolConfig& config = context_.config(buffer.pool);
    const shared::HoldWord seen = ledger.read(hold.id);
    // The lost event may have been the death of this writer.
    if (seen.state == shared::HoldState::gone && hold.part.writable && !config.traits.reusable_after_writer_death) {
      segments_.taint(buffer.place.segment);
    }
    if (seen.state != shared::HoldState::cached && holds_.revoke(client, hold.id, seen)) return;
    if (buffer.daemon_refs > 0 || buffer.holds.size() > 1) ledger.set_flags(hold.id, shared::kElsewhere);
    // From its cache, a writer that the config no longer has would go on allocating without asking.
    if (hold.part.writable && (config.removed || !access_.may_write(client, buffer.pool)))
      holds_.watch(client, hold.id);
  });
  ledger.header().revocations.fetch_add(1, std::memory_order_release);
}

// Release signals and wake-ups may have been lost, and so may the ending of a relay whose takeover has gone.
void Recovery::reconcile_loans() {
  for (const auto& entry : context_.channels().by_lender) {
    const LaneId lane = entry.second;
    memory_.for_each_loan(lane, [&](std::uint32_t index, const shared::LoanCopy& loan) {
      if (loan.word.taken_over()) loans_.end_relay(lane, index, loan.word.position());
    });
  }
  for (const auto& entry : context_.channels().links) leftovers_.add(entry.first);
  loans_.check_all_later();
  channels_.tell_all_ends();
}

// Those who have these segments mapped keep their holds, but nobody else can map them any more.
void Recovery::remove_values_in(const std::set<SegmentId>& lost) {
  const auto is_lost = [&](const Part& part) { return lost.contains(context_.buffer(part.buffer).place.segment); };
  const auto remove_lost = [&](const auto& table, auto value_of, auto& owner) {
    for (auto next = table.begin(); next != table.end();) {
      const auto& entry = *next++;
      if (std::ranges::none_of(value_of(entry.second).parts, is_lost)) continue;
      const auto key = entry.first;  // A copy, since the entry goes.
      owner.remove(key);
    }
  };
  remove_lost(context_.state().names, std::mem_fn(&Name::value), names_);
  remove_lost(context_.state().tickets, std::mem_fn(&Ticket::value), tickets_);
  remove_lost(context_.state().gradients, std::identity(), gradients_);
}

}  // namespace tensord::broker
