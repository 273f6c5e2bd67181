#pragma once

#include <cstdint>
#include <optional>
#include <string>

namespace tensord::broker {

// What the server knows of a pool's disk.
struct DiskStatus {
  enum class Phase { none, opening, closed, open };

  Phase phase = Phase::none;
  bool spills = false;   // Whether evictable names move there.
  bool stalled = false;  // It has got nowhere with its work for a long time.
  std::string fault{};   // Why it is closed.
  std::uint64_t capacity = 0;
  std::optional<std::uint64_t> quota{};  // Per user.
};

}  // namespace tensord::broker
