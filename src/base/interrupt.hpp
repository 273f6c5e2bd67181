#pragma once

#include <atomic>

#include "base/call_context.hpp"

namespace tensord {

// No sleep lasts longer than this where something other than its waker may have to end it.
inline constexpr Nanos kSleepSlice = 50 * kMillisecond;

// A language binding sets this to a function that throws when its user has asked to stop, as with Ctrl-C. The main
// thread's waits call it after a signal and after each slice of sleep, with no lock held.
inline std::atomic<void (*)()> interrupt_check = nullptr;

// Whether this call's waits must wake up for that.
bool is_interruptible();

inline void check_interrupt() {
  if (is_interruptible()) interrupt_check.load(std::memory_order_relaxed)();
}

// A call within a call, for a scope. Nothing interrupts its waits and no other task runs during them, as a destructor
// or a fork needs. So it must give itself a short TimeLimit.
class Uninterrupted {
 public:
  Uninterrupted() { call_context().interruptible = false; }

 private:
  OtherCalls outer_;
};

}  // namespace tensord
