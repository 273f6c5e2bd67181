#include "buffers/unmapper.hpp"

#include <pthread.h>

#include <atomic>
#include <deque>
#include <system_error>

#include "base/parallel.hpp"
#include "base/scheduler.hpp"
#include "memory/mappers.hpp"
#include "threads/locks.hpp"

namespace tensord::detail {
namespace {

std::atomic<std::uint64_t> mappings_given = 0;
std::atomic<std::uint64_t> mappings_destroyed = 0;

// Its thread ends whenever there is nothing left to do.
class Unmapper {
 public:
  void add(std::shared_ptr<const void> mapping) {
    const std::lock_guard lock(mutex_);
    Work& work = work_(lock);
    if (!work.running) start_background_thread([this] { run(); });
    work.running = true;
    work.mappings.push_back(std::move(mapping));
    ++mappings_given;
  }

  // The driver shuts down at exit, and must not be called meanwhile.
  void stop() {
    const std::lock_guard lock(unmapping_);
    stopped_(lock) = true;
  }

 private:
  struct Work {
    std::deque<std::shared_ptr<const void>> mappings;
    bool running = false;
  };
  class UnmappingMutex : public std::mutex {};

  void run() {
    ::pthread_setname_np(::pthread_self(), "tensord-unmap");
    while (true) {
      const std::lock_guard unmapping(unmapping_);
      if (stopped_(unmapping) || !take_next()) return;
      ++mappings_destroyed;
    }
  }

  std::shared_ptr<const void> take_next() {
    const std::lock_guard lock(mutex_);
    Work& work = work_(lock);
    work.running = !work.mappings.empty();
    if (!work.running) return nullptr;
    std::shared_ptr<const void> next = std::move(work.mappings.front());
    work.mappings.pop_front();
    return next;
  }

  std::mutex mutex_;
  Guarded<Work, Held<std::mutex>> work_;
  UnmappingMutex unmapping_;
  Guarded<bool, Held<UnmappingMutex>> stopped_;
};

bool driver_is_inherited() { return memory::host_device_kind().inherited(); }

// Never destroyed. The child of a fork cannot use the driver, and so never comes to this.
Unmapper& unmapper() {
  static auto* const instance = [] {
    std::atexit([] {
      if (!driver_is_inherited()) unmapper().stop();
    });
    return new Unmapper;
  }();
  return *instance;
}

}  // namespace

void destroy_in_background(std::shared_ptr<const void> mapping) noexcept {
  try {
    if (!driver_is_inherited()) unmapper().add(std::move(mapping));
  } catch (const std::system_error&) {  // NOLINT(bugprone-empty-catch)
    // No thread can be started, so it has been destroyed here.
  }
}

void await_background_destruction(Nanos deadline) {
  const std::uint64_t goal = mappings_given;
  while (mappings_destroyed < goal && !driver_is_inherited() && monotonic_now() < deadline) nap(100 * kMicrosecond);
}

}  // namespace tensord::detail
