#pragma once

#include <cstdint>

namespace tensord::bench {

// The time for which this machine's cores had work, and the part of it in which a hypervisor ran something else.
struct CoreTime {
  std::uint64_t wanted = 0;
  std::uint64_t stolen = 0;

  // Since the machine started.
  static CoreTime now();

  void add_since(const CoreTime& start);
  // The kernel counts in hundredths of a second, so a few of them prove nothing, and give 0.
  [[nodiscard]] double stolen_share() const;
};

}  // namespace tensord::bench
