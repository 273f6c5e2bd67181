#include "base/scheduler.hpp"

#include <poll.h>
#include <sys/eventfd.h>

#include <algorithm>
#include <exception>

#include "base/descriptors.hpp"
#include "base/interrupt.hpp"

namespace tensord {

void WakeQueue::add(SleeperId sleeper) noexcept {
  const std::lock_guard lock(mutex_);
  woken_.push_back(sleeper);
  if (descriptor_ && woken_.size() == 1) ::eventfd_write(descriptor_.get(), 1);
}

int WakeQueue::open() {
  const std::lock_guard lock(mutex_);
  descriptor_ = KeptFd::marked(new_eventfd());
  if (!woken_.empty()) ::eventfd_write(descriptor_.number(), 1);
  return descriptor_.number();
}

void WakeQueue::close() {
  const std::lock_guard lock(mutex_);
  descriptor_.reset();
  woken_.clear();
}

std::vector<SleeperId> WakeQueue::take() {
  const std::lock_guard lock(mutex_);
  eventfd_t count = 0;
  ::eventfd_read(descriptor_.get(), &count);
  return std::exchange(woken_, {});
}

// The C++ runtime keeps one list of the exceptions under way for each thread, which tasks would get out of order.
Scheduler* usable_scheduler() {
  Scheduler* scheduler = call_context().scheduler;
  return scheduler != nullptr && !std::current_exception() && std::uncaught_exceptions() == 0 ? scheduler : nullptr;
}

void nap(Nanos duration) { await_descriptor(-1, 0, duration); }

bool await_descriptor(int descriptor, short events, Nanos duration) {
  duration = std::min(duration, kSleepSlice);
  pollfd watched{.fd = descriptor, .events = events};
  if (Scheduler* scheduler = usable_scheduler()) {
    // A scheduler watches only for reading.
    constexpr Nanos kBetweenLooks = 5 * kMillisecond;
    const bool looks = descriptor >= 0 && events != POLLIN;
    scheduler->sleep(0, looks ? -1 : descriptor,
                     monotonic_now() + (looks ? std::min(duration, kBetweenLooks) : duration));
    return ::poll(&watched, 1, 0) > 0;
  }
  const timespec slice = to_timespec(duration);
  if (::ppoll(&watched, 1, &slice, nullptr) > 0) return true;
  check_interrupt();
  return false;
}

}  // namespace tensord
