#include "broker/allocation/imports.hpp"

#include <algorithm>

#include "base/fail.hpp"
#include "base/text.hpp"
#include "shared/control.hpp"
#include "wire/limits.hpp"

namespace tensord::broker {

Outcome Imports::serve(Call& call, const wire::Import& import) {
  access_.require(call, Right::write, import.pool);
  const Addition addition{.holds = 1, .stored_bytes = sizeof(Buffer)};
  limit_evictor_.choose(call, addition);
  if (import.size == 0 || import.size > kMaxBytes)
    fail(Code::invalid_argument, "cannot import ", import.size, " bytes");
  const ClientId watcher = watcher_of(import);
  make_room(call, import);
  limit_evictor_.make_room(call, addition);

  const SegmentId segment = segments_.add(import.pool, import.size, false);
  context_.commit(SegmentCommitted{segment});
  const HoldId hold = buffer_maker_.make(call.client, import.size, {{segment, 0}, import.size}).hold;
  segments_.taint(segment);
  if (!import.writable) context_.commit(HoldChanged{call.client, hold, false});
  if (watcher != 0) context_.commit(ImportWatched{watcher, segment});
  // It must not go into the client's cache.
  context_.ledger(call.client).set_flags(hold, shared::kWatched);
  return holds_.describe(holds_.hold_of(call, hold));
}

// 0 if it names none.
ClientId Imports::watcher_of(const wire::Import& import) const {
  if (import.watcher.empty()) return 0;
  const auto& clients = context_.state().client_by_secret;
  const auto watcher = clients.find(import.watcher);
  if (watcher == clients.end()) fail(Code::not_found, "the daemon does not know the import's watcher");
  if (context_.client(watcher->second).imports.size() >= wire::kMaxWatchedImports) {
    fail(Code::out_of_memory, "at most ", wire::kMaxWatchedImports,
         " imported buffers can wait for their callbacks; release some");
  }
  return watcher->second;
}

void Imports::make_room(Call& call, const wire::Import& import) {
  const PoolId pool = import.pool;
  if (!shortage_for(call, import).empty()) reclaimer_.take_back_cached(call, pool, Sweep::pool);
  descriptor_room_.make(context_.peer_of(call.client), 1, 1);
  if (const std::string shortage = shortage_for(call, import); !shortage.empty()) {
    fail(Code::out_of_memory, "pool ", quote(context_.config(pool).name), " has no room to import ",
         format_bytes(import.size), ": ", shortage, ". ", holders_.who_fills(pool, context_.peer_of(call.client)),
         "Release or remove something, or raise the limit");
  }
  while (!segments_.make_room(pool, import.size)) {
  }
}

// Empty if there is none.
std::string Imports::shortage_for(const Call& call, const wire::Import& import) const {
  const Peer& peer = context_.peer_of(call.client);
  if (!segments_.can_make_room(import.pool, import.size)) {
    return cat("its capacity is ", format_bytes(context_.config(import.pool).capacity));
  }
  if (import.size > limits_.quota_left(import.pool, peer.uid)) return cat("user ", peer.uid, " has reached its quota");
  if (limits_.descriptors_of(peer.uid) >= limits_.limits_of(peer).descriptors.value_or(0)) {
    return cat("user ", peer.uid, " has reached limits.descriptors");
  }
  if (!limits_.descriptors_allow(1)) return "the daemon is out of descriptors (raise its ulimit -n or LimitNOFILE)";
  if (context_.usage(import.pool).cells.taken() == shared::kMaxCells)
    return "it has all the buffers that a pool can have";
  return "";
}

Outcome Imports::serve(Call& call, const wire::AwaitReturns& await) {
  const std::set<SegmentId>& imports = context_.client(call.client).imports;
  for (const SegmentId segment : await.taken) {
    if (imports.contains(segment)) context_.commit(ImportForgotten{call.client, segment});
  }
  wire::Returns returns;
  std::ranges::copy_if(imports, std::back_inserter(returns.segments),
                       [&](SegmentId segment) { return !context_.state().segments.contains(segment); });
  if (!returns.segments.empty() || context_.expired(call, await.timeout)) return returns;
  return Wait{{Topic::Kind::returns}, later_by(call.since, await.timeout)};
}

}  // namespace tensord::broker
