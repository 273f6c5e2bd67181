#pragma once

#include "daemon/io/event_loop.hpp"

namespace tensord::daemon {

// A thread for calls that may be slow or hang, such as those to a device's driver or to a disk, so that they hold up
// neither the loop nor the workers that commit host memory. It starts with its first job, and runs them in order.
class JobThread {
 public:
  // Returns what the loop is to do afterwards, if anything. It may outlive the daemon's parts, so it must own all that
  // it uses itself.
  using Job = std::function<Task()>;

  explicit JobThread(EventLoop& loop);
  JobThread(const JobThread&) = delete;
  JobThread& operator=(const JobThread&) = delete;
  // It does not wait for a job that is under way.
  ~JobThread();

  // For the loop's thread.
  void run(Job job);

 private:
  struct Queue;
  std::shared_ptr<Queue> queue_;
};

}  // namespace tensord::daemon
