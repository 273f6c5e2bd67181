#pragma once

#include "daemon/io/event_loop.hpp"

namespace tensord::daemon {

// The one thread on which the daemon calls a device's driver, so that a driver which is slow or hangs holds up neither
// the loop nor the workers that commit host memory. It starts with its first job, and runs them in order.
class DriverThread {
 public:
  // Returns what the loop is to do afterwards, if anything. It may outlive the daemon's parts, so it must own all that
  // it uses itself.
  using Job = std::function<Task()>;

  explicit DriverThread(EventLoop& loop);
  DriverThread(const DriverThread&) = delete;
  DriverThread& operator=(const DriverThread&) = delete;
  // It does not wait for a job that is under way.
  ~DriverThread();

  // For the loop's thread.
  void run(Job job);

 private:
  struct Queue;
  std::shared_ptr<Queue> queue_;
};

}  // namespace tensord::daemon
