#pragma once

#include <tensord/dtype.hpp>
#include <tensord/memory.hpp>

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace tensord {

/// `reserved_bytes` is the sum of `used_bytes`, `pooled_bytes` and `padding_bytes`.
struct PoolInfo {
  std::string name;
  Memory memory = Memory::shm;
  std::uint64_t capacity_bytes = 0;
  std::uint64_t reserved_bytes = 0;  ///< Taken from the system.
  std::uint64_t used_bytes = 0;      ///< Held by someone.
  std::uint64_t buffers = 0;         ///< Held by someone.
  std::uint64_t pooled_bytes = 0;    ///< Kept for reuse, by the daemon or by clients.
  std::uint64_t padding_bytes = 0;   ///< Lost to rounding.
  std::uint64_t hits = 0;            ///< Allocations served without new system memory, client caches included.
  std::uint64_t misses = 0;
  std::uint64_t returned = 0;  ///< Releases kept for reuse.
  double hit_ratio = 0;
};

struct NameInfo {
  std::string name;
  std::string pool;
  std::uint64_t revision = 0;
  std::uint64_t nbytes = 0;  ///< Of the buffers that it holds.
  std::uint64_t tensors = 0;
  bool is_bundle = false;
  bool writable = false;
  std::optional<DType> dtype;  ///< With `shape`, only for a single tensor.
  std::vector<std::int64_t> shape;
  std::uint32_t owner = 0;    ///< A uid.
  double age = 0;             ///< Seconds since it was put.
  std::optional<double> ttl;  ///< Seconds until it is removed.
  bool evictable = false;
};

/// A name, and where its value is.
struct NameDetails : NameInfo {
  bool resident = true;  ///< In memory. If not, `get` brings it back from the disk.
  bool persistent = false;
};

struct ClientInfo {
  std::uint64_t id = 0;
  std::int32_t pid = 0;  ///< As the daemon sees it; 0 outside its PID namespace.
  std::uint32_t uid = 0;
  std::string command;
  std::uint64_t buffers = 0;  ///< With `held_bytes`, what it has in use.
  std::uint64_t held_bytes = 0;
  std::uint64_t cached_bytes = 0;
  double age = 0;  ///< Seconds since it connected.
};

/// What a process has in use of one revision of a name, or of no name.
struct HoldingInfo {
  std::string name;  ///< Empty, with a revision of 0, for the buffers that belong to none.
  std::uint64_t revision = 0;
  bool current = false;  ///< If not, the name has been replaced or removed since, and no longer has these buffers.
  std::uint64_t buffers = 0;
  std::uint64_t held_bytes = 0;
  double age = 0;  ///< Seconds since it got the first of them.
};

struct Status {
  std::int32_t pid = 0;  ///< The serving process.
  std::string version;
  std::string socket;
  double uptime = 0;  ///< Seconds.
  std::uint64_t clients = 0;
  std::uint64_t names = 0;
  std::uint64_t tickets = 0;
  std::uint64_t waiting = 0;   ///< Calls that wait for a name, for room or for other holders.
  std::uint64_t requests = 0;  ///< Served since the daemon started.
};

}  // namespace tensord
