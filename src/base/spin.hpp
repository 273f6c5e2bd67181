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
// A poll also fails when the peer needs this very core. The kernel often wakes one side on the core of the other, and
// has no cause to part two that sleep in turns. So if a wait ends soon after its poll has failed, the next polls offer
// the core to others for as long as someone takes it. The peer can then answer, and both stay runnable until one is
// moved. The time that others have does not count against the limit.
template <class Thread>
class BasicSpinner {
 public:
  explicit BasicSpinner(Nanos limit) : limit_(limit) {}

  // Whether ready() came true. If not, the caller sleeps.
  template <class Ready>
  bool poll(Ready ready, Nanos deadline = kNever) {
    if (limit_ == 0) return false;
    if (penalty_ > 0) reconsider();
    if (skips_left_ > 0) {
      --skips_left_;
      return false;
    }
    // What is there at once says nothing about whether polling pays.
    if (ready()) return true;
    Nanos now = Thread::now();
    Nanos end = later_by(now, limit_);
    Nanos next_offer = offers_left_ == kOffersInVain ? now : now + kBetweenOffers;
    for (; now < std::min(end, deadline); now = Thread::now()) {
      if (offers_left_ > 0 && now >= next_offer) {
        const Nanos absence = offer_core(now);
        next_offer = now + absence + kBetweenOffers;
        if (absence > kOwnPartOfAbsence) end = later_by(end, absence - kOwnPartOfAbsence);
      }
      if (ready()) {
        penalty_ /= 2;
        return true;
      }
    }
    if (deadline < end) return false;
    offers_left_ = 0;
    soon_after_failure_ = now + kSoon;
    skips_left_ = penalty_;
    penalty_ = std::min(2 * penalty_ + 1, kMaxSkips);
    return false;
  }

 private:
  static constexpr unsigned kMaxSkips = 255;
  static constexpr unsigned kWaitsInBurst = 16;
  static constexpr Nanos kPause = 10 * kMillisecond;
  static constexpr Nanos kSoon = 400 * kMicrosecond;
  static constexpr Nanos kBetweenOffers = kMicrosecond;
  static constexpr unsigned kOffersInVain = 64;
  // An offer that returns sooner has not been taken.
  static constexpr Nanos kShortestAbsence = 1500;
  static constexpr Nanos kOwnPartOfAbsence = 2 * kShortestAbsence;
  // Whoever keeps the core for longer is no peer that answers, and a sleeper would have got it back sooner. So each
  // such absence must be paid for by a rest from offers, though a few in a row are forgiven.
  static constexpr Nanos kLongestAbsence = kMillisecond;
  static constexpr Nanos kRestPerAbsence = 500 * kMillisecond;
  static constexpr Nanos kRestForgiven = 3 * kRestPerAbsence;

  // Returns how long it was gone.
  Nanos offer_core(Nanos before) {
    Thread::yield();
    const Nanos now = Thread::now();
    const Nanos absence = now - before;
    offers_left_ = absence < kShortestAbsence ? offers_left_ - 1 : kOffersInVain;
    if (absence > kLongestAbsence) {
      no_offers_until_ = std::max(no_offers_until_, now - std::min(now, kRestForgiven)) + kRestPerAbsence;
      if (now < no_offers_until_) offers_left_ = 0;
    }
    return absence;
  }

  // Before each wait that follows a failure.
  void reconsider() {
    const Nanos now = Thread::now();
    if (now < std::exchange(soon_after_failure_, 0) && now >= no_offers_until_) offers_left_ = kOffersInVain;
    // After a pause the two sides may have other cores. Waits that are always far apart keep their penalty.
    ++waits_since_pause_;
    if (now - std::exchange(last_wait_, now) < kPause) return;
    if (std::exchange(waits_since_pause_, 0) > kWaitsInBurst) penalty_ = skips_left_ = 0;
  }

  Nanos limit_;
  unsigned penalty_ = 0;
  unsigned skips_left_ = 0;
  std::uint64_t waits_since_pause_ = 0;
  Nanos last_wait_ = 0;
  unsigned offers_left_ = 0;
  Nanos soon_after_failure_ = 0;
  Nanos no_offers_until_ = 0;
};

using Spinner = BasicSpinner<OwnThread>;

}  // namespace tensord
