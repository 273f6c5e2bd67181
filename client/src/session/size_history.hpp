#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <utility>

namespace tensord::detail {

// Tells a program that allocates the same few large sizes over and over, for which the cache should keep a buffer of
// each, from one whose sizes do not come back. The cache of that one only keeps memory from its next allocation.
class SizeHistory {
 public:
  // For an allocation that the cache could not serve: whether it has followed the one before it earlier too.
  bool is_recurring(std::uint64_t length) {
    const std::pair step(std::exchange(last_, length), length);
    if (step.first == length || std::ranges::count(steps_, step) != 0) return true;
    steps_.at(count_++ % steps_.size()) = step;
    return false;
  }

 private:
  std::array<std::pair<std::uint64_t, std::uint64_t>, 64> steps_{};
  std::size_t count_ = 0;
  std::uint64_t last_ = 0;
};

}  // namespace tensord::detail
