#pragma once

#include "base/time.hpp"

namespace tensord::daemon {

// Tells when a process has been silent for too long. It counts its own ticks and not the time that has passed, so a
// suspend or a freeze of both processes is one tick, however long it lasts.
class Watchdog {
 public:
  // The silence begins now. kNever turns it off.
  void allow(Nanos silence, Nanos now) {
    interval_ = silence == kNever ? kNever : silence / kTicks;
    next_tick_ = later_by(now, interval_);
    ticks_ = 0;
  }

  [[nodiscard]] Nanos next_tick() const { return next_tick_; }

  // Says whether a tick has come that is past the silence allowed.
  bool barks(Nanos now) {
    if (now < next_tick_) return false;
    next_tick_ = later_by(now, interval_);
    return ++ticks_ >= kTicks;
  }

 private:
  static constexpr unsigned kTicks = 6;

  Nanos interval_ = kNever;
  Nanos next_tick_ = kNever;
  unsigned ticks_ = 0;
};

}  // namespace tensord::daemon
