#pragma once

#include <chrono>
#include <cstdint>
#include <string>
#include <vector>

#include "broker/pool_config.hpp"
#include "broker/user_limits.hpp"
#include "daemon/io/address.hpp"

namespace tensord::daemon {

enum class Backing { memfd, posix };

// As the file has it. Asking the driver what it means must wait until the daemon has done all its forking.
struct GpuSettings {
  std::string device = "cuda:0";  // Or a UUID.
  std::string capacity = "50%";
  std::string quota{};
};

// As the file has it. A share can be worked out only once the folder is open.
struct DiskSettings {
  std::string folder{};  // Empty if there is none.
  std::string capacity = "50%";
  std::string quota{};
};

struct PoolSettings {
  broker::PoolConfig pool;  // Its traits are for the provider to fill in.
  Backing backing = Backing::memfd;
  bool huge_pages = true;
  std::string heap;  // Of a dma pool. Empty for the best that works.
  GpuSettings gpu{};
  DiskSettings disk{};
};

// Whether its persistent names go into the daemon's state folder, if it has no disk of its own.
inline bool can_have_default_disk(const PoolSettings& settings) {
  return settings.pool.name == "default" && settings.pool.memory == Memory::shm && settings.backing == Backing::memfd;
}

struct Config {
  std::string socket;              // An absolute path, or empty if unset.
  std::string log_level = "info";  // debug, info, warning or error.
  // Unused pooled memory goes back to the system after one to two times this. Above 0.
  std::chrono::nanoseconds linger = std::chrono::seconds(30);
  // How long the daemon polls for the next request before it sleeps. 0 turns polling off.
  std::chrono::nanoseconds spin = std::chrono::microseconds(100);
  std::optional<Address> metrics;  // Where to serve them over HTTP.
  broker::UserLimits limits;
  std::vector<PoolSettings> pools;  // In file order, and never empty.
  // Set when the file names no pool: each device that works then gets one, after `pools`.
  bool add_device_pools = false;
  std::string text;  // What it was read from.
};

// One shm pool, "default", of half the limit.
Config default_config(std::uint64_t memory_limit);

// A file with no pools gets the default pool. An error in the file is reported as "FILE:LINE: KEY: cause; cure".
Config read_config(const std::string& path, std::uint64_t memory_limit);

}  // namespace tensord::daemon
