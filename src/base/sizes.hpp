#pragma once

#include <cstdint>
#include <string>

namespace tensord {

inline constexpr std::uint64_t kKiB = 1024;
inline constexpr std::uint64_t kMiB = 1024 * kKiB;
inline constexpr std::uint64_t kGiB = 1024 * kMiB;

// Where buffers, and the tensors packed into one, start. DLPack consumers expect it.
inline constexpr std::uint64_t kAlignment = 256;

// No size or offset is larger (1 PiB), so that sums of a few of them cannot overflow.
inline constexpr std::uint64_t kMaxBytes = std::uint64_t{1} << 50;

// By how much something would pass its limit.
constexpr std::uint64_t excess(std::uint64_t amount, std::uint64_t limit) {
  return amount > limit ? amount - limit : 0;
}

constexpr std::uint64_t round_down(std::uint64_t value, std::uint64_t step) { return value / step * step; }
constexpr std::uint64_t round_up(std::uint64_t value, std::uint64_t step) { return round_down(value + step - 1, step); }

// Whether memory of `size` bytes is recycled for a request of `wanted`: it may be a quarter larger.
constexpr bool fits_for_reuse(std::uint64_t size, std::uint64_t wanted) {
  return size >= wanted && size - wanted <= wanted / 4;
}

std::uint64_t page_size();
// 2 MiB with pages of 4 KiB, but 512 MiB with pages of 64 KiB, as on Grace.
std::uint64_t huge_page_size();

// "512 B", "1.5 KiB", "336.5 MiB".
std::string format_bytes(std::uint64_t bytes);

}  // namespace tensord
