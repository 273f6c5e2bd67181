#include "base/sizes.hpp"

#include <unistd.h>

#include <array>
#include <atomic>
#include <cmath>
#include <fstream>

#include "base/fail.hpp"

namespace tensord {

std::uint64_t page_size() { return static_cast<std::uint64_t>(::getpagesize()); }

std::uint64_t huge_page_size() {
  // A static with an initializer has a lock, which a fork could leave taken.
  static constinit std::atomic<std::uint64_t> known = 0;
  std::uint64_t bytes = known.load(std::memory_order_relaxed);
  if (bytes != 0) return bytes;
  std::ifstream("/sys/kernel/mm/transparent_hugepage/hpage_pmd_size") >> bytes;
  // A container may have no /sys. A huge page is what one page of 8-byte table entries maps.
  if (bytes == 0) bytes = page_size() / 8 * page_size();
  std::uint64_t first = 0;
  return known.compare_exchange_strong(first, bytes, std::memory_order_relaxed) ? bytes : first;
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
