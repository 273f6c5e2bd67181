#pragma once

#include <sched.h>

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

// What polling needs of the system.
struct OwnThread {
  static Nanos now() { return monotonic_now(); }
  static void yield() { ::sched_yield(); }
};

// Polls briefly before a sleep, for as long as that pays. Waking a sleeper costs more than most requests, but polling
// is wasted when the peer is slow, so each failure doubles the waits that go straight to sleep.
//
// The kernel often wakes one side on the core of the other, and has no cause to part two that sleep in turns. So a
// poll offers its core to others now and then. The peer can then answer, and both stay runnable until one is moved.
template <class Thread>
class BasicSpinner {
 public:
  explicit BasicSpinner(Nanos limit) : limit_(limit) {}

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
    Nanos now = Thread::now();
    const Nanos end = later_by(now, limit_);
    for (Nanos next_offer = now + between_offers_; now < std::min(end, deadline); now = Thread::now()) {
      const bool offers = now >= std::max(next_offer, no_offers_until_);
      if (offers) {
        if (!offer_core(now)) return ready();
        next_offer = Thread::now() + between_offers_;
      }
      if (ready()) {
        between_offers_ = offers ? kWhenSharing : kWhenAlone;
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
  // The time between offers. What comes during one has probably come from this core.
  static constexpr Nanos kWhenAlone = 10 * kMicrosecond;
  static constexpr Nanos kWhenSharing = kMicrosecond;
  // Whoever keeps the core for longer is no peer that answers, but has a whole time slice.
  static constexpr Nanos kLongAbsence = kMillisecond;
  // Such absences then take no more than one part in this many of the time.
  static constexpr Nanos kRestPerAbsence = 50;

  // Returns false if the core was gone for long. A sleeper would have got it back sooner, so offers then stop a while.
  bool offer_core(Nanos now) {
    Thread::yield();
    const Nanos absence = Thread::now() - now;
    if (absence < kLongAbsence) return true;
    no_offers_until_ = now + std::min(kRestPerAbsence * absence, kSecond);
    return false;
  }

  // After a pause the two sides may have other cores. Waits that are always far apart keep their penalty.
  void forgive_an_earlier_burst() {
    const Nanos now = Thread::now();
    ++waits_since_pause_;
    if (now - std::exchange(last_wait_, now) < kPause) return;
    if (std::exchange(waits_since_pause_, 0) > kWaitsInBurst) penalty_ = skips_left_ = 0;
  }

  Nanos limit_;
  unsigned penalty_ = 0;
  unsigned skips_left_ = 0;
  std::uint64_t waits_since_pause_ = 0;
  Nanos last_wait_ = 0;
  Nanos between_offers_ = kWhenAlone;
  Nanos no_offers_until_ = 0;
};

using Spinner = BasicSpinner<OwnThread>;

}  // namespace tensord
