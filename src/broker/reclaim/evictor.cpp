#include "broker/reclaim/evictor.hpp"

namespace tensord::broker {

Lack Evictor::lack_of(const Demand& demand, std::uint64_t room) const {
  const std::uint64_t charged = balance_of(context_.usage(demand.pool).charged, demand.uid) + demand.size;
  return {.uid = demand.uid,
          .pool = demand.pool,
          .quota = excess(charged, context_.config(demand.pool).quota.value_or(UINT64_MAX)),
          .room = room,
          .gap = demand.fills_gaps ? std::optional(demand) : std::nullopt};
}

Evictor::Result Evictor::evict_for_pool(Call& call, const Demand& demand) {
  const bool has_gap = find_gap(context_.usage(demand.pool), demand).has_value();
  const std::uint64_t reserved = segments_.reserved_for_buffers(demand.pool) + demand.segment_size;
  return evict(call, lack_of(demand, has_gap ? 0 : excess(reserved, context_.config(demand.pool).capacity)));
}

Evictor::Result Evictor::evict_for_system(Call& call, const Demand& demand) {
  return evict(call, lack_of(demand, demand.segment_size));
}

// It spares most refusals a look at every name.
bool Evictor::is_hopeless(const Lack& lack) const {
  if (lack.quota == 0 && lack.room == 0) return false;
  const PoolUsage& usage = context_.usage(lack.pool);
  if (usage.evictable_refs == 0 || lack.quota > usage.evictable_bytes) return true;
  std::uint64_t staying = 0;
  for (const auto& [uid, bytes] : usage.charged) staying += bytes;
  staying -= usage.evictable_bytes;
  return lack.room > segments_.reserved_for_buffers(lack.pool) - staying &&
         (!lack.gap || lack.gap->size > usage.reserved - staying);
}

// The names that others are having written will give room too.
Evictor::Result Evictor::nothing_to_evict(PoolId pool) const {
  if (const ChangeId spill = spiller_.latest_in(pool); spill != 0) return Wait{{Topic::Kind::change, spill}};
  return false;
}

Evictor::Result Evictor::evict(Call& call, const Lack& lack) {
  const bool goes_on = call.eviction != nullptr;
  if (!goes_on && is_hopeless(lack)) return nothing_to_evict(lack.pool);
  const auto eviction = goes_on ? std::move(call.eviction) : Eviction::begin(context_, names_, lack);
  const Eviction::Search search = eviction->search_some();
  if (search == Eviction::Search::not_enough) return nothing_to_evict(lack.pool);

  LimitEvictor::Victims victims;
  if (search == Eviction::Search::enough) victims = eviction->take_some();
  if (const ChangeId spill = spiller_.evict(victims, true); spill != 0) eviction->spill = spill;
  collector_.free_unheld_buffers();
  if (search == Eviction::Search::unfinished || eviction->has_more()) {
    call.eviction = eviction;
    return context_.next_turn();
  }
  if (context_.state().disks.changes.contains(eviction->spill)) return Wait{{Topic::Kind::change, eviction->spill}};
  // What it had chosen in earlier events may all have been used since.
  return victims.empty() && goes_on ? Result(context_.next_turn()) : !victims.empty();
}

bool Evictor::evict_at_once(const Lack& lack) {
  Eviction eviction(context_, names_, lack);
  Eviction::Search search = Eviction::Search::unfinished;
  while (search == Eviction::Search::unfinished) search = eviction.search_some();
  if (search == Eviction::Search::not_enough) return false;
  while (eviction.has_more()) spiller_.evict(eviction.take_some(), false);
  collector_.free_unheld_buffers();
  return true;
}

}  // namespace tensord::broker
