#include "broker/reports/status_report.hpp"

namespace tensord::broker {

Outcome StatusReport::serve(Call& /*call*/, const wire::GetStatus& /*status*/) const {
  const State& state = context_.state();
  return wire::Status{.clients = state.clients.size() - 1,  // Without the asker.
                      .names = state.name_count(),
                      .tickets = state.tickets.size(),
                      .waiting = context_.waits().size(),
                      .requests = context_.counters().requests};
}

MetricsSnapshot StatusReport::metrics(const Peer& asker) {
  const State& state = context_.state();
  const Counters& counters = context_.counters();
  std::vector<wire::PoolRecord> records = pools_.records();
  MetricsSnapshot metrics{.clients = state.clients.size(),
                          .names = state.name_count(),
                          .names_only_on_disk = state.disks.only_on_disk,
                          .tickets = state.tickets.size(),
                          .waiting = context_.waits().size(),
                          .requests = counters.requests,
                          .names_expired = counters.names_expired,
                          .descriptors = limits_.descriptors_in_use(),
                          .descriptor_budget = context_.settings().descriptors,
                          .channels = channels_.seen_by(asker)};
  for (PoolId pool = 0; pool < records.size(); ++pool) {
    if (!access_.may(asker, Right::read, pool)) continue;
    const auto visible = [&](std::map<Uid, std::uint64_t> charged) {
      std::erase_if(charged, [&](const auto& entry) { return !access_.sees_holder(asker, entry.first, pool); });
      return charged;
    };
    const Counters::Pool& counted = counters.pools[pool];
    metrics.pools.push_back(
        {std::move(records[pool]), context_.config(pool).quota, counted.evictions, visible(state.pools[pool].charged)});
    const DiskStatus& status = disks_.status(pool);
    if (status.phase == DiskStatus::Phase::none) continue;
    const DiskUsage& disk = state.pools[pool].disk;
    metrics.pools.back().disk = {disks_.works(pool), status.capacity,        status.quota,        disk.bytes,
                                 disk.copies,        disk.persistent_copies, counted.disk_writes, counted.disk_reads,
                                 counted.disk_drops, visible(disk.charged)};
  }
  for (const auto& [uid, usage] : state.users) {
    if (!access_.trusted(asker) && uid != asker.uid) continue;
    const Peer user{.uid = uid};
    metrics.users.push_back({uid, access_.trusted(user), limits_.limits_of(user), usage, limits_.descriptors_of(uid),
                             context_.waits().count(uid), balance_of(state.stored_bytes, uid)});
  }
  return metrics;
}

}  // namespace tensord::broker
