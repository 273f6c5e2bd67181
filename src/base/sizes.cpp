#include "base/sizes.hpp"

#include <unistd.h>

#include <array>
#include <cmath>
#include <fstream>

#include "base/fail.hpp"

namespace tensord {

std::uint64_t page_size() { return static_cast<std::uint64_t>(::sysconf(_SC_PAGESIZE)); }

std::uint64_t huge_page_size() {
  static const std::uint64_t size = [] {
    std::uint64_t bytes = 0;
    std::ifstream("/sys/kernel/mm/transparent_hugepage/hpage_pmd_size") >> bytes;
    // A container may have no /sys. A huge page is what one page of 8-byte table entries maps.
    return bytes != 0 ? bytes : page_size() / 8 * page_size();
  }();
  return size;
}

std::string format_bytes(std::uint64_t bytes) {
  constexpr std::array kUnits{"B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
  auto value = static_cast<double>(bytes);
  std::size_t unit = 0;
  for (; value >= 1023.95; ++unit) value /= 1024;
  const auto tenths = std::llround(value * 10);
  return cat(tenths / 10, tenths % 10 == 0 ? "" : cat(".", tenths % 10), " ", kUnits[unit]);
}

}  // namespace tensord
