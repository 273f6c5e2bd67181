#include <algorithm>

#include "base/fail.hpp"
#include "broker/broker.hpp"
#include "wire/failure.hpp"

namespace tensord::broker {

Broker::Outcome Broker::serve(Call& call, const wire::Trim& trim) {
  wire::Trimmed trimmed;
  collect_all_returns();
  bool known = trim.pool.empty();
  for (PoolId pool = 0; pool < settings_.pools.size(); ++pool) {
    if (trim.pool.empty() ? !may_write(call.client, pool) : trim.pool != settings_.pools[pool].name) continue;
    known = true;
    require(call, Right::write, pool);
    const std::uint64_t reserved = state_.pools[pool].reserved;
    for (const auto& [client, ledger] : ledgers_) {
      for_each_hold(client, [&, client = client, ledger = ledger](const Hold& hold) {
        if (state_.buffers.at(hold.part.buffer).pool == pool) revoke(client, hold.id, ledger.read(hold.id));
      });
    }
    free_unheld_buffers();
    retire_empty_segments(pool);
    trimmed.bytes += reserved - state_.pools[pool].reserved;
  }
  if (!known) throw wire::no_such_pool(trim.pool);
  return trimmed;
}

void Broker::retire(SegmentId segment) {
  emptied_since_aging_.erase(segment);
  const PoolId pool = state_.segments.at(segment).pool;
  waits_.wake({Topic::Kind::room, pool});
  if (state_.segments.at(segment).tainted) waits_.wake({Topic::Kind::returns});
  commit(SegmentRetired{segment, pool});
}

void Broker::retire_empty_segments(PoolId pool) {
  const auto& empty = state_.pools[pool].empty_segments;
  while (!empty.empty()) retire(empty.begin()->second);
}

void Broker::start_aging() { next_aging_ = std::min(next_aging_, later_by(now_, settings_.linger)); }

// Takes back what has not been used since the last time. A hold that has been in use all along is watched from then on,
// so that aging can stop, and an idle daemon never wakes.
void Broker::age() {
  const std::set<SegmentId> recent = std::exchange(emptied_since_aging_, {});
  bool busy = false;
  for (const auto& [client, ledger] : ledgers_) {
    for_each_hold(client, [&, client = client, ledger = ledger](const Hold& hold) {
      const shared::HoldWord seen = ledger.read(hold.id);
      const bool private_to_client =
          seen.state != shared::HoldState::released && !seen.has(shared::kElsewhere | shared::kWatched);
      if (private_to_client && seen.has(shared::kTouched)) {
        ledger.clear_flags(hold.id, shared::kTouched);
        busy = true;
      } else if (private_to_client) {
        watch(client, hold.id);
      } else {
        revoke(client, hold.id, seen);
      }
    });
  }
  free_unheld_buffers();

  for (const PoolUsage& usage : state_.pools) {
    for (const auto& [size, segment] : std::vector(usage.empty_segments.begin(), usage.empty_segments.end())) {
      if (!recent.contains(segment)) retire(segment);
    }
    busy = busy || !usage.empty_segments.empty();
  }
  next_aging_ = busy ? later_by(now_, settings_.linger) : kNever;
}

}  // namespace tensord::broker
