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
  if (!aging_) {
    aging_ = Aging{.recent = segments_.begin_aging()};
  } else if (segments_.agings_asked_for() != aging_->asked_for) {
    // Perhaps for a hold that this one has passed already.
    aging_->holds_remain = true;
  }
  const bool is_done = age_some_holds(*aging_);
  collector_.free_unheld_buffers();
  aging_->asked_for = segments_.agings_asked_for();
  if (!is_done) return;
  segments_.finish_aging(aging_->recent, aging_->holds_remain);
  aging_.reset();
}

bool Reclaimer::age_some_holds(Aging& aging) {
  const auto& clients = context_.state().clients;
  std::size_t seen = 0;
  for (auto entry = clients.lower_bound(aging.client); entry != clients.end(); ++entry) {
    const auto& [id, client] = *entry;
    if (std::exchange(aging.client, id) != id) aging.slot = 0;
    if (!context_.ledgers().contains(id)) continue;
    for (; aging.slot < client.holds.size(); ++aging.slot) {
      if (++seen > kHoldsAtOnce) return false;
      const Hold& hold = client.holds[aging.slot];
      if (hold.live() && age_hold(id, hold.id)) aging.holds_remain = true;
    }
  }
  return true;
}

bool Reclaimer::age_hold(ClientId client, HoldId hold) {
  const shared::Ledger ledger = context_.ledger(client);
  const shared::HoldWord seen = ledger.read(hold);
  if (seen.state == shared::HoldState::released || seen.has(shared::kElsewhere | shared::kWatched)) {
    holds_.revoke(client, hold, seen);
  } else if (seen.has(shared::kTouched)) {
    ledger.clear_flags(hold, shared::kTouched);
    return true;
  } else {
    holds_.watch(client, hold);
  }
  return false;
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
