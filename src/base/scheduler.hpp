#pragma once

#include <cstdint>
#include <memory>
#include <mutex>
#include <vector>

#include "base/kept_fd.hpp"
#include "base/time.hpp"

namespace tensord {

// Names one sleeping task. 0 is for one that nobody will wake.
using SleeperId = std::uintptr_t;

// How any thread tells an event loop which of its tasks to wake.
class WakeQueue {
 public:
  void add(SleeperId sleeper) noexcept;

  // For the loop. The descriptor is readable while the queue has something, and exists only while tasks sleep.
  int open();
  void close();
  std::vector<SleeperId> take();

 private:
  std::mutex mutex_;
  std::vector<SleeperId> woken_;
  KeptFd descriptor_;
};

// A language binding's way to let other tasks of the thread run while a call waits. They may call the library too, so a
// task sleeps without any lock or role that those need, and nothing may point into its stack: a greenlet's is moved.
class Scheduler {
 public:
  Scheduler() = default;
  Scheduler(const Scheduler&) = delete;
  Scheduler& operator=(const Scheduler&) = delete;

  // Returns when the sleeper is in the queue, the descriptor (unless it is -1) is readable, or the deadline has come,
  // and perhaps earlier. Of the tasks that watch one descriptor, one is woken. Throws if the task is cancelled.
  virtual void sleep(SleeperId sleeper, int descriptor, Nanos deadline) = 0;
  // Tells the thread's tasks apart. Null is its first.
  [[nodiscard]] virtual const void* task() const = 0;

  std::shared_ptr<WakeQueue> queue;

 protected:
  ~Scheduler() = default;
};

// The call's scheduler, or null if it must block its thread.
Scheduler* usable_scheduler();

// Each sleeps for at most a slice, lets other tasks run meanwhile, and throws if the call is interrupted.
void nap(Nanos duration);
// Returns whether one of these events of poll() has come.
bool await_descriptor(int descriptor, short events, Nanos duration);

}  // namespace tensord
