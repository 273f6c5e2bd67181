#pragma once

#include <map>
#include <vector>

#include "broker/state/state.hpp"
#include "broker/user_limits.hpp"

namespace tensord::broker {

// What the broker has to say for metrics, as far as one user may see it.
struct MetricsSnapshot {
  struct Disk {
    bool works = false;
    std::uint64_t capacity = 0;
    std::optional<std::uint64_t> quota;
    std::uint64_t bytes = 0;
    std::uint64_t names = 0;
    std::uint64_t persistent_names = 0;
    std::uint64_t writes = 0;
    std::uint64_t reads = 0;
    std::uint64_t drops = 0;
    std::map<Uid, std::uint64_t> charged;
  };
  struct Pool {
    wire::PoolRecord record;
    std::optional<std::uint64_t> quota;
    std::uint64_t evictions = 0;
    std::map<Uid, std::uint64_t> charged;
    std::optional<Disk> disk;
  };
  struct User {
    Uid uid = 0;
    bool trusted = false;
    UserLimits limits;
    UserUsage usage;
    std::uint64_t descriptors = 0;
    std::uint64_t waits = 0;
    std::uint64_t stored_bytes = 0;
  };

  std::uint64_t clients = 0;
  std::uint64_t names = 0;
  std::uint64_t names_only_on_disk = 0;
  std::uint64_t tickets = 0;
  std::uint64_t waiting = 0;
  std::uint64_t requests = 0;
  std::uint64_t names_expired = 0;
  std::uint64_t descriptors = 0;
  std::uint64_t descriptor_budget = 0;
  std::vector<Pool> pools;
  std::vector<User> users;
  wire::Channels channels;
};

}  // namespace tensord::broker
