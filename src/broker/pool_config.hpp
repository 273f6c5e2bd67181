#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include <tensord/memory.hpp>

#include "memory/traits.hpp"

namespace tensord::broker {

// Whom a right is given to.
struct Principals {
  bool everyone = false;
  std::vector<std::uint32_t> uids;
  std::vector<std::uint32_t> gids;

  bool operator==(const Principals&) const = default;
};

struct PoolConfig {
  std::string name;
  Memory memory = Memory::shm;
  std::string device{};  // What clients find its GPU by.
  memory::Traits traits;
  std::uint64_t capacity = 0;
  std::optional<std::uint64_t> quota;  // Per user.
  Principals writers;                  // Besides root and the daemon's own user.
  Principals readers;
  std::vector<std::string> prefixes;
  bool readers_may_block = false;
  // An earlier daemon had it, and it stays only for what is still in it.
  bool removed = false;
  // Allocations wait while its driver is starting, and are refused while there is a fault.
  bool starting = false;
  std::string fault{};
};

}  // namespace tensord::broker
