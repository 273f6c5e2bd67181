#pragma once

#include <atomic>

#include "base/spin.hpp"
#include "shared/futex.hpp"

namespace tensord::detail {

// A mutex that is left by a plain store. Uncontended, taking and leaving it was measured at 7 ns, and at 15 ns for
// std::mutex. A message takes its session's four times, so that would add a sixth to its time.
class QuickMutex {
 public:
  void lock() {
    if (!try_lock()) wait();
  }

  // It looks for sleepers first, because the mutex may be destroyed as soon as it is free.
  void unlock() {
    const bool awaited = sleepers_.load(std::memory_order_relaxed) != 0;
    taken_.store(0, std::memory_order_release);
    if (awaited) wake(taken_);
  }

  // In the child of a fork, which lacks the threads that were waiting.
  void forget_sleepers() { sleepers_ = 0; }

 private:
  bool try_lock() { return taken_.exchange(1, std::memory_order_acquire) == 0; }

  [[gnu::noinline, gnu::cold]] static void wake(const std::atomic<std::uint32_t>& word) {
    shared::futex_wake_one(word);
  }

  // A holder that was already in unlock() wakes nobody, so each sleep is short.
  [[gnu::noinline, gnu::cold]] void wait() {
    const auto free_and_taken = [this] {
      relax_cpu();
      return taken_.load(std::memory_order_relaxed) == 0 && try_lock();
    };
    if (soon(free_and_taken, 32)) return;
    ++sleepers_;
    while (!try_lock()) shared::futex_wait(taken_, 1, kMillisecond);
    --sleepers_;
  }

  std::atomic<std::uint32_t> taken_ = 0;
  std::atomic<std::uint32_t> sleepers_ = 0;
};

}  // namespace tensord::detail
