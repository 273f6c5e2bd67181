#pragma once

#include "base/at_exit.hpp"
#include "base/interrupt.hpp"
#include "base/scheduler.hpp"
#include "shared/futex.hpp"

namespace tensord::detail {

// Lets one thread or task sleep until it alone is woken. Both sides hold the same lock. It must lie on the heap.
class Wakeup {
 public:
  // Lets go of the lock meanwhile, and may return early. Only a task watches the descriptor; see Scheduler::sleep().
  template <class Lock>
  void sleep(Lock& lock, Nanos deadline, int descriptor = -1) {
    if (state_.exchange(kAsleep) == kWoken) return state_.store(kAwake);
    Scheduler* scheduler = usable_scheduler();
    if (scheduler != nullptr) queue_ = scheduler->queue;
    lock.unlock();
    const AtExit awake([&] {
      lock.lock();
      state_ = kAwake;
      queue_.reset();
    });
    if (scheduler != nullptr) return scheduler->sleep(id(), descriptor, deadline);
    const Nanos left = time_until(deadline, monotonic_now());
    shared::futex_wait(state_, kAsleep, is_interruptible() ? std::min(left, kSleepSlice) : left);
  }

  // If nobody sleeps, the next sleep ends at once.
  void wake() noexcept {
    if (state_.exchange(kWoken) != kAsleep) return;
    queue_ ? queue_->add(id()) : shared::futex_wake_one(state_);
  }

 private:
  static constexpr std::uint32_t kAwake = 0;
  static constexpr std::uint32_t kAsleep = 1;
  static constexpr std::uint32_t kWoken = 2;

  [[nodiscard]] SleeperId id() const { return reinterpret_cast<SleeperId>(this); }

  std::atomic<std::uint32_t> state_ = kAwake;
  std::shared_ptr<WakeQueue> queue_;
};

}  // namespace tensord::detail
