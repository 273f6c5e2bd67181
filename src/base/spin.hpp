#pragma once

#include <algorithm>
#include <utility>

#include "base/time.hpp"

namespace tensord {

inline void relax_cpu() {
#if defined(__x86_64__) || defined(__i386__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

// Whether ready() comes true within a number of looks. Reading the clock takes as long as many looks at a shared word,
// and what comes meanwhile would wait for it.
template <class Ready>
bool soon(Ready ready, std::size_t looks = 256) {
  for (; looks > 0; --looks) {
    if (ready()) return true;
  }
  return false;
}

// Polls briefly before a sleep, for as long as that pays. Waking a sleeper costs more than most requests, but polling
// is wasted when the peer is slow or needs this very core, so each failure doubles the waits that go straight to sleep.
class Spinner {
 public:
  explicit Spinner(Nanos limit) : limit_(limit) {}

  // Whether ready() came true. If not, the caller sleeps.
  template <class Ready>
  bool poll(Ready ready, Nanos deadline = kNever) {
    if (limit_ == 0) return false;
    if (penalty_ > 0) forgive_an_earlier_burst();
    if (skips_left_ > 0) {
      --skips_left_;
      return false;
    }
    // What is there at once says nothing about whether polling pays.
    if (ready()) return true;
    const Nanos end = later_by(monotonic_now(), limit_);
    while (monotonic_now() < std::min(end, deadline)) {
      if (ready()) {
        penalty_ /= 2;
        return true;
      }
    }
    if (deadline < end) return false;
    skips_left_ = penalty_;
    penalty_ = std::min(2 * penalty_ + 1, kMaxSkips);
    return false;
  }

 private:
  static constexpr unsigned kMaxSkips = 255;
  static constexpr unsigned kWaitsInBurst = 16;
  static constexpr Nanos kPause = 10 * kMillisecond;

  // After a pause the two sides may have other cores. Waits that are always far apart keep their penalty.
  void forgive_an_earlier_burst() {
    const Nanos now = monotonic_now();
    ++waits_since_pause_;
    if (now - std::exchange(last_wait_, now) < kPause) return;
    if (std::exchange(waits_since_pause_, 0) > kWaitsInBurst) penalty_ = skips_left_ = 0;
  }

  Nanos limit_;
  unsigned penalty_ = 0;
  unsigned skips_left_ = 0;
  std::uint64_t waits_since_pause_ = 0;
  Nanos last_wait_ = 0;
};

}  // namespace tensord
