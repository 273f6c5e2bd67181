#include "daemon/commit/stale_mappings.hpp"

#include <set>

#include "base/sizes.hpp"
#include "base/text.hpp"
#include "shared/futex.hpp"

namespace tensord::daemon {
namespace {

// A client must wake, ask, and have its driver unmap, which may wait for a kernel.
constexpr Nanos kTimeToUnmap = 2 * kSecond;
constexpr std::size_t kMostMappersNamed = 8;

}  // namespace

void StaleMappings::add(broker::SegmentId segment, broker::PoolId pool, std::uint64_t size,
                        std::vector<broker::ClientId> mappers) {
  last_retirement_.at(pool) = monotonic_now();
  for (const broker::ClientId client : mappers) wake(client);
  retired_.push_back({segment, pool, size, std::move(mappers)});
  if (retired_.size() > 2 * left_when_counted_) forget_unmapped();
}

bool StaleMappings::memory_is_due(broker::PoolId pool, Nanos since) const {
  return monotonic_now() < std::min(last_retirement_.at(pool), since) + kTimeToUnmap;
}

void StaleMappings::wake_all() const {
  for (const auto& [id, client] : broker_.state().clients) wake(id);
}

void StaleMappings::wake(broker::ClientId client) const {
  if (!broker_.state().clients.contains(client)) return;
  std::atomic<std::uint32_t>& word = broker_.ledger_of(client).header().retirements;
  word.fetch_add(1, std::memory_order_release);
  shared::futex_wake_all(word);
}

void StaleMappings::forget_unmapped() {
  for (Retired& retired : retired_) {
    std::erase_if(retired.mappers, [&](broker::ClientId client) {
      const Connection* connection = connections_.of(client);
      return connection == nullptr || !connection->attachments.has_yet_to_hear_of(retired.segment);
    });
  }
  std::erase_if(retired_, [](const Retired& retired) { return retired.mappers.empty(); });
  left_when_counted_ = retired_.size();
}

std::uint64_t StaleMappings::bytes_in(broker::PoolId pool) {
  forget_unmapped();
  std::uint64_t bytes = 0;
  for (const Retired& retired : retired_) bytes += retired.pool == pool ? retired.size : 0;
  return bytes;
}

std::string StaleMappings::who_maps(broker::PoolId pool) {
  const std::uint64_t bytes = bytes_in(pool);
  if (bytes == 0) return "";
  std::set<pid_t> pids;
  for (const Retired& retired : retired_) {
    if (retired.pool != pool) continue;
    for (const broker::ClientId client : retired.mappers) pids.insert(broker_.state().clients.at(client).peer.pid);
  }
  std::string list;
  for (std::size_t named = 0; const pid_t pid : pids) {
    if (named++ < kMostMappersNamed) list += cat(list.empty() ? "pid " : ", ", pid);
  }
  return cat("; ", format_bytes(bytes), " that the pool has given up is still mapped by ", list,
             pids.size() > kMostMappersNamed ? " and others" : "",
             ", which may be stopped or have an older client library");
}

}  // namespace tensord::daemon
