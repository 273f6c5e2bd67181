#include "broker/reclaim/reclaimer.hpp"

#include "base/fail.hpp"
#include "wire/failure.hpp"

namespace tensord::broker {

Outcome Reclaimer::serve(Call& call, const wire::Trim& trim) {
  loans_.check_all_later();
  bool known = trim.pool.empty();
  for (PoolId pool = 0; pool < context_.pool_count(); ++pool) {
    if (trim.pool.empty() ? !access_.may_write(call.client, pool) : trim.pool != context_.config(pool).name) continue;
    known = true;
    access_.require(call, Right::write, pool);
    const std::uint64_t reserved = context_.usage(pool).reserved;
    for (const auto& [client, ledger] : context_.ledgers()) {
      context_.client(client).for_each_hold([&, client = client, ledger = ledger](const Hold& hold) {
        const shared::HoldWord seen = ledger.read(hold.id);
        if (seen.state != shared::HoldState::in_use && context_.buffer(hold.part.buffer).pool == pool)
          holds_.revoke(client, hold.id, seen);
      });
    }
    collector_.free_unheld_buffers();
    const bool is_done = segments_.retire_unused(pool);
    call.trimmed += reserved - context_.usage(pool).reserved;
    if (!is_done) return context_.next_turn();
  }
  if (!known) throw wire::no_such_pool(trim.pool);
  return wire::Trimmed{call.trimmed};
}

// Once is enough for a call: the holds that remain are then watched, and so are new ones while it waits.
void Reclaimer::take_back_cached(Call& call, PoolId pool, Sweep sweep) {
  if (call.swept >= sweep) return;
  call.swept = sweep;
  loans_.check_all_later();
  loans_.collect_returns();
  for (const auto& entry : context_.state().clients) {
    const shared::Ledger ledger = context_.ledger(entry.first);
    entry.second.for_each_hold([&](const Hold& hold) {
      // Most need nothing, and the ledger is far quicker to read than their buffers are.
      const shared::HoldWord seen = ledger.read(hold.id);
      if (seen.state == shared::HoldState::in_use && seen.has(shared::kWatched | shared::kElsewhere)) return;
      const Buffer& buffer = context_.buffer(hold.part.buffer);
      if (buffer.daemon_refs > 0 || (sweep != Sweep::all_pools && buffer.pool != pool)) return;
      if (sweep != Sweep::user || buffer.charged_to == call.uid) holds_.watch(entry.first, hold.id);
    });
  }
  collector_.free_unheld_buffers();
}

// A hold that has been in use all along is watched from then on, so that aging can stop, and an idle daemon never
// wakes.
void Reclaimer::age() {
  const std::set<SegmentId> recent = segments_.begin_aging();
  bool holds_remain = false;
  for (const auto& [client, ledger] : context_.ledgers()) {
    context_.client(client).for_each_hold([&, client = client, ledger = ledger](const Hold& hold) {
      const shared::HoldWord seen = ledger.read(hold.id);
      const bool private_to_client =
          seen.state != shared::HoldState::released && !seen.has(shared::kElsewhere | shared::kWatched);
      if (private_to_client && seen.has(shared::kTouched)) {
        ledger.clear_flags(hold.id, shared::kTouched);
        holds_remain = true;
      } else if (private_to_client) {
        holds_.watch(client, hold.id);
      } else {
        holds_.revoke(client, hold.id, seen);
      }
    });
  }
  collector_.free_unheld_buffers();
  segments_.finish_aging(recent, holds_remain);
}

void Reclaimer::enforce_settings() {
  // The linger period may be shorter now.
  if (segments_.next_aging() != kNever) segments_.start_aging();
  // From its cache, a former writer would go on allocating without asking.
  for (const auto& entry : context_.state().clients) {
    entry.second.for_each_hold([&](const Hold& hold) {
      if (hold.part.writable && !access_.may_write(entry.first, context_.buffer(hold.part.buffer).pool)) {
        holds_.watch(entry.first, hold.id);
      }
    });
  }
  collector_.free_unheld_buffers();
  for (PoolId pool = 0; pool < context_.pool_count(); ++pool) {
    if (context_.usage(pool).reserved > context_.config(pool).capacity) segments_.retire_unused(pool);
  }
}

}  // namespace tensord::broker
