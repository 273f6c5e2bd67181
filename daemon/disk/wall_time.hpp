#pragma once

#include <algorithm>
#include <chrono>

#include "base/time.hpp"

namespace tensord::daemon {

// Turns the broker's instants into times of day, which go on through a reboot, and back.
class WallTime {
 public:
  [[nodiscard]] std::int64_t of_past(Nanos instant) const { return wall_ - static_cast<std::int64_t>(now_ - instant); }
  [[nodiscard]] Nanos past(std::int64_t time) const { return now_ - std::max<std::int64_t>(wall_ - time, 0); }

  // 0 stands for never, and so does a time beyond the year 2262.
  [[nodiscard]] std::int64_t of_deadline(Nanos deadline) const {
    const Nanos left = time_until(deadline, now_);
    return left > static_cast<Nanos>(INT64_MAX - wall_) ? 0 : wall_ + static_cast<std::int64_t>(left);
  }
  [[nodiscard]] Nanos deadline(std::int64_t time) const {
    return time == 0 ? kNever : now_ + std::max<std::int64_t>(time - wall_, 0);
  }

 private:
  Nanos now_ = monotonic_now();
  std::int64_t wall_ = std::chrono::nanoseconds(std::chrono::system_clock::now().time_since_epoch()).count();
};

}  // namespace tensord::daemon
