#pragma once

#include <algorithm>
#include <utility>

#include "base/sizes.hpp"
#include "wire/limits.hpp"

namespace tensord::detail {

// Decides how many more buffers of its size an allocation asks for, to fill the cache: none, until the client has had
// to ask for several small buffers of one size in a row.
class SpareForecast {
 public:
  // For each allocation that the cache could not serve.
  std::uint32_t spares_for(std::uint64_t length) {
    const std::uint64_t size = round_up(std::max<std::uint64_t>(length, 1), kAlignment);
    run_length_ = std::exchange(run_size_, size) == size ? std::min(run_length_ + 1, kRunBeforeSpares) : 0;
    return run_length_ < kRunBeforeSpares ? 0 : std::min<std::uint64_t>(kSpareBytes / size, wire::kMaxSpares);
  }

 private:
  static constexpr std::uint64_t kSpareBytes = 256 * kKiB;
  static constexpr std::uint32_t kRunBeforeSpares = 16;

  std::uint64_t run_size_ = 0;
  std::uint32_t run_length_ = 0;
};

}  // namespace tensord::detail
