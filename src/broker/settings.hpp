#pragma once

#include <functional>
#include <memory>

#include "broker/pool_config.hpp"
#include "broker/state/records.hpp"
#include "broker/user_limits.hpp"

namespace tensord::shared {
class ControlCell;
}

namespace tensord::broker {

struct Call;

inline constexpr std::uint64_t kDescriptorsPerClient = 3;

struct Settings {
  std::vector<PoolConfig> pools;
  // Each pool's control table, kMaxCells long.
  std::vector<shared::ControlCell*> control_tables;
  Uid daemon_uid = 0;
  // Pooled memory that has been unused for between one and two of these goes back to the system.
  Nanos linger = 30 * kSecond;
  // One for each segment and kDescriptorsPerClient for each client.
  std::uint64_t descriptors = 1024;
  UserLimits limits;
  // While the server is still looking for devices, which may bring further pools.
  bool pools_awaited = false;
  // If set, it gives the bytes of a pool's retired segments that clients keep by mapping them.
  std::function<std::uint64_t(PoolId)> stale_bytes;
  // If set, it is shown each call that has waited before that is served again, and null afterwards.
  std::function<void(const Call*)> on_woken;
  // If set, it is given what would take long to free, and may do that on any thread.
  std::function<void(std::shared_ptr<void>)> dispose;
};

}  // namespace tensord::broker
