// Memory that a client brings. It is a segment of one buffer that is tainted from the start, so it is never given out
// again and is retired with its last holder. Its owner learns of that through a watcher.

#include <algorithm>

#include "base/fail.hpp"
#include "base/text.hpp"
#include "broker/broker.hpp"
#include "shared/control.hpp"
#include "wire/limits.hpp"

namespace tensord::broker {

// It never waits, because the server has the descriptor only during this event.
Broker::Outcome Broker::serve(Call& call, const wire::Import& import) {
  const PoolId pool = import.pool;
  require(call, Right::write, pool);
  charge(call, {.holds = 1, .stored_bytes = sizeof(Buffer)});
  if (import.size == 0 || import.size > kMaxBytes)
    fail(Code::invalid_argument, "cannot import ", import.size, " bytes");
  const auto watcher = state_.client_by_secret.find(import.watcher);
  const bool watched = watcher != state_.client_by_secret.end();
  if (!watched && !import.watcher.empty()) fail(Code::not_found, "the daemon does not know the import's watcher");
  if (watched && state_.clients.at(watcher->second).imports.size() >= wire::kMaxWatchedImports) {
    fail(Code::out_of_memory, "at most ", wire::kMaxWatchedImports,
         " imported buffers can wait for their callbacks; release some");
  }

  const wire::Allocate wanted{pool, import.size};
  if (!shortage_for_import(call, wanted).empty()) take_back_cached(call, pool, Sweep::pool);
  if (!descriptors_allow(1)) retire_empty_segments(pool);
  if (const std::string shortage = shortage_for_import(call, wanted); !shortage.empty()) {
    fail(Code::out_of_memory, "pool ", quote(settings_.pools[pool].name), " has no room to import ",
         format_bytes(import.size), ": ", shortage, ". ", who_fills(pool, peer_of(call.client)),
         "Release or remove something, or raise the limit");
  }
  while (room(pool) < import.size) retire(state_.pools[pool].empty_segments.rbegin()->second);

  const SegmentId segment = state_.last_id + 1;
  commit(SegmentAdded{segment, pool, import.size});
  commit(SegmentCommitted{segment});
  const HoldId hold = add_buffer(call.client, wanted, {{segment, 0}, import.size}).hold;
  commit(SegmentTainted{segment});
  if (!import.writable) commit(HoldChanged{call.client, hold, false});
  if (watched) commit(ImportWatched{watcher->second, segment});
  // It must not go into the client's cache.
  ledgers_.at(call.client).set_flags(hold, shared::kWatched);
  return describe(hold_of(call, hold));
}

std::string Broker::shortage_for_import(const Call& call, const wire::Allocate& wanted) const {
  const Peer& peer = peer_of(call.client);
  if (!can_make_room(wanted.pool, wanted.length))
    return cat("its capacity is ", format_bytes(settings_.pools[wanted.pool].capacity));
  if (wanted.length > quota_left(wanted.pool, peer.uid)) return cat("user ", peer.uid, " has reached its quota");
  if (descriptors_of(peer.uid) >= limits_of(peer).descriptors.value_or(0))
    return cat("user ", peer.uid, " has reached limits.descriptors");
  if (!descriptors_allow(1)) return "the daemon is out of descriptors (raise its ulimit -n or LimitNOFILE)";
  return state_.pools[wanted.pool].cells.taken() == shared::kMaxCells ? "it has all the buffers that a pool can have"
                                                                      : "";
}

Broker::Outcome Broker::serve(Call& call, const wire::AwaitReturns& await) {
  const std::set<SegmentId>& imports = state_.clients.at(call.client).imports;
  for (const SegmentId segment : await.taken) {
    if (imports.contains(segment)) commit(ImportForgotten{call.client, segment});
  }
  wire::Returns returns;
  std::ranges::copy_if(imports, std::back_inserter(returns.segments),
                       [&](SegmentId segment) { return !state_.segments.contains(segment); });
  if (!returns.segments.empty() || expired(call, await.timeout)) return returns;
  return Wait{{Topic::Kind::returns}, later_by(call.since, await.timeout)};
}

}  // namespace tensord::broker
