#include "broker/clients/departures.hpp"

#include <cassert>

#include "shared/control.hpp"

namespace tensord::broker {

bool Departures::end_some_holds(ClientId client) {
  const Client& dead = context_.client(client);
  if (dead.slots.taken() <= kHoldsAtOnce) return false;
  end_all_but_holds(client);
  std::size_t& slot = next_slots_[client];
  for (std::size_t ended = 0; ended < kHoldsAtOnce && slot < dead.holds.size(); ++slot) {
    if (!dead.holds[slot].live()) continue;
    end_hold(client, Hold(dead.holds[slot]));
    ++ended;
  }
  return slot < dead.holds.size();
}

void Departures::end_all_but_holds(ClientId client) {
  const Client& dead = context_.client(client);
  context_.waits().drop_all(client);
  watches_.end_all_of(client);
  while (!dead.making.empty()) names_.resign(client, std::string(*dead.making.begin()));
  channels_.remove_client(client);
}

void Departures::remove(ClientId client) {
  end_all_but_holds(client);
  context_.client(client).for_each_hold([&](const Hold& hold) { end_hold(client, hold); });
  next_slots_.erase(client);
  pins_.end_all_of(client);
  keep_cache_counters_of(client);
  tickets_.sponsor_ended(client);
  context_.commit(ClientRemoved{client});
  context_.detach_ledger(client);
  assert(context_.ledgers().size() == context_.state().clients.size());
}

void Departures::end_hold(ClientId client, const Hold& hold) {
  const Buffer& buffer = context_.buffer(hold.part.buffer);
  const shared::HoldWord seen = context_.ledger(client).read(hold.id);
  if (seen.state == shared::HoldState::in_use) {
    const bool was_writing = hold.part.writable && !seen.has(shared::kLent);
    if (was_writing && !context_.config(buffer.pool).traits.reusable_after_writer_death) {
      segments_.taint(buffer.place.segment);
    }
    context_.control_cell(buffer).evict(context_.client(client).lock_token);
  }
  if (!holds_.revoke(client, hold.id, seen)) holds_.release(client, hold.id);
}

void Departures::keep_cache_counters_of(ClientId client) {
  const shared::Ledger ledger = context_.ledger(client);
  const shared::LedgerHeader& header = ledger.header();
  for (PoolId pool = 0; pool < context_.pool_count(); ++pool) {
    if (!access_.may_write(client, pool)) continue;
    Counters::Pool& counters = context_.counters().pools[pool];
    counters.hits += header.counters[pool].hits.load(std::memory_order_relaxed);
    counters.returned += header.counters[pool].returned.load(std::memory_order_relaxed);
  }
}

}  // namespace tensord::broker
