#pragma once

#include <chrono>
#include <cstdint>
#include <string_view>

namespace tensord {

// "4096", "8GiB", "1.5 gib", "8Gi" and "8G" (all binary), "8GB" (decimal), or "50%" of `whole`. The result is above 0.
std::uint64_t parse_size(std::string_view text, std::uint64_t whole);

// A whole number from 1 to a billion.
std::uint64_t parse_count(std::string_view text);

// "30s", "100 us", "5min", or a number of seconds. The result is from 0 to a year.
std::chrono::nanoseconds parse_duration(std::string_view text);

}  // namespace tensord
