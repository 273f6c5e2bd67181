#include "broker/reports/pool_report.hpp"

#include <algorithm>

namespace tensord::broker {

Outcome PoolReport::serve(Call& call, const wire::ListPools& /*list*/) {
  if (context_.settings().pools_awaited) return Wait{{Topic::Kind::pools}};
  std::vector<wire::PoolRecord> all = records();
  wire::Pools visible;
  for (PoolId pool = 0; pool < all.size(); ++pool) {
    if (context_.config(pool).removed && all[pool].reserved_bytes == 0) continue;
    if (access_.may(context_.peer_of(call.client), Right::read, pool)) visible.pools.push_back(std::move(all[pool]));
  }
  return visible;
}

std::vector<wire::PoolRecord> PoolReport::records() {
  const State& state = context_.state();
  for (const auto& entry : state.clients) holds_.collect_releases(entry.first);
  loans_.check_all_later();
  collector_.free_unheld_buffers();

  std::vector<wire::PoolRecord> all;
  all.reserve(context_.pool_count());
  for (PoolId pool = 0; pool < context_.pool_count(); ++pool) all.push_back(record_of(pool));
  const std::set<BufferId> lent = tracer_.buffers_on_loan();
  for (const auto& entry : state.clients) add_cache_of(entry.first, lent, all);
  for (wire::PoolRecord& record : all) {
    record.padding_bytes = record.reserved_bytes - record.used_bytes - record.pooled_bytes;
  }
  return all;
}

// As far as the state knows.
wire::PoolRecord PoolReport::record_of(PoolId pool) const {
  const PoolConfig& config = context_.config(pool);
  const PoolUsage& usage = context_.usage(pool);
  const Counters::Pool& counters = context_.counters().pools[pool];
  const auto& stale_bytes = context_.settings().stale_bytes;
  return {.name = config.name,
          .memory = static_cast<std::uint32_t>(config.memory),
          .capacity_bytes = config.capacity,
          .reserved_bytes = usage.reserved + (stale_bytes ? stale_bytes(pool) : 0),
          .used_bytes = usage.length_of_buffers,
          .buffers = usage.cells.taken(),
          .pooled_bytes = usage.unused + usage.bytes_in_gaps(),
          .hits = counters.hits,
          .misses = counters.misses,
          .returned = counters.returned};
}

// What a client has done in its cache shows only in its ledger.
void PoolReport::add_cache_of(ClientId client, const std::set<BufferId>& lent,
                              std::vector<wire::PoolRecord>& records) const {
  const shared::Ledger ledger = context_.ledger(client);
  for (PoolId pool = 0; pool < records.size(); ++pool) {
    if (!access_.may_write(client, pool)) continue;
    records[pool].hits += ledger.header().counters[pool].hits.load(std::memory_order_relaxed);
    records[pool].returned += ledger.header().counters[pool].returned.load(std::memory_order_relaxed);
  }
  context_.client(client).for_each_hold([&](const Hold& hold) {
    const shared::HoldWord seen = ledger.read(hold.id);
    if (seen.state == shared::HoldState::in_use && seen.has(shared::kElsewhere)) return;
    const Buffer& buffer = context_.buffer(hold.part.buffer);
    if (buffer.daemon_refs > 0 || buffer.holds.size() > 1) return;
    wire::PoolRecord& record = records[buffer.pool];
    record.used_bytes -= buffer.length;
    if (seen.state == shared::HoldState::in_use || lent.contains(hold.part.buffer)) {
      record.used_bytes += std::min(ledger.entry(hold.id).length.load(std::memory_order_relaxed), buffer.size);
    } else {
      record.pooled_bytes += buffer.size;
      --record.buffers;
    }
  });
}

}  // namespace tensord::broker
