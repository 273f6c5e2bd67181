#include "host.hpp"

#include <array>
#include <fstream>
#include <string>

namespace tensord::bench {

CoreTime CoreTime::now() {
  std::ifstream file("/proc/stat");
  std::string label;
  std::array<std::uint64_t, 8> ticks{};
  file >> label;
  for (std::uint64_t& count : ticks) file >> count;
  const auto [user, nice, system, idle, waiting, interrupts, deferred, steal] = ticks;
  return {.wanted = user + nice + system + interrupts + deferred + steal, .stolen = steal};
}

void CoreTime::add_since(const CoreTime& start) {
  const CoreTime end = now();
  wanted += end.wanted - start.wanted;
  stolen += end.stolen - start.stolen;
}

double CoreTime::stolen_share() const {
  return stolen < 3 ? 0 : static_cast<double>(stolen) / static_cast<double>(wanted);
}

}  // namespace tensord::bench
