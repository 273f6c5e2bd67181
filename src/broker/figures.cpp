#include "broker/metrics_snapshot.hpp"

#include "broker/broker.hpp"

namespace tensord::broker {

MetricsSnapshot Broker::metrics(const Peer& asker, Nanos now) {
  begin_event(now);
  std::vector<wire::PoolRecord> records = pool_records();
  MetricsSnapshot figures{.clients = state_.clients.size(),
                          .names = state_.names.size(),
                          .tickets = state_.tickets.size(),
                          .waiting = waits_.size(),
                          .requests = requests_,
                          .names_expired = names_expired_,
                          .descriptors = descriptors_in_use(),
                          .descriptor_budget = settings_.descriptors,
                          .channels = channels_seen_by(asker)};
  for (PoolId pool = 0; pool < records.size(); ++pool) {
    if (!may(asker, Right::read, pool)) continue;
    std::map<Uid, std::uint64_t> charged = state_.pools[pool].charged;
    std::erase_if(charged, [&](const auto& entry) { return !sees_holder(asker, entry.first, pool); });
    figures.pools.push_back(
        {std::move(records[pool]), settings_.pools[pool].quota, counters_[pool].evictions, std::move(charged)});
  }
  for (const auto& [uid, usage] : state_.users) {
    if (!trusted(asker) && uid != asker.uid) continue;
    const Peer user{.uid = uid};
    figures.users.push_back({uid, trusted(user), limits_of(user), usage, descriptors_of(uid), waits_.count(uid),
                             balance_of(state_.stored_bytes, uid)});
  }
  finish_event();
  return figures;
}

}  // namespace tensord::broker
