#include "daemon/common/job_thread.hpp"

#include <unistd.h>

#include <condition_variable>
#include <cstdlib>
#include <deque>
#include <mutex>

#include "base/parallel.hpp"

namespace tensord::daemon {

struct JobThread::Queue {
  void serve() {
    std::unique_lock lock(mutex);
    while (true) {
      changed.wait(lock, [this] { return !jobs.empty() || loop == nullptr; });
      if (loop == nullptr) return;
      Job job = std::move(jobs.front());
      lock.unlock();
      Task afterwards = std::exchange(job, {})();
      lock.lock();
      jobs.pop_front();
      if (afterwards && loop != nullptr) loop->post(std::move(afterwards));
    }
  }

  std::mutex mutex;
  std::condition_variable changed;
  EventLoop* loop = nullptr;
  std::deque<Job> jobs;  // The first is under way.
  bool started = false;
};

JobThread::JobThread(EventLoop& loop) : queue_(std::make_shared<Queue>()) { queue_->loop = &loop; }

JobThread::~JobThread() {
  const std::lock_guard lock(queue_->mutex);
  queue_->loop = nullptr;
  queue_->changed.notify_one();
  // A driver's own exit handlers, which would run after this one, may wait for the call that is under way.
  if (!queue_->jobs.empty()) ::on_exit([](int status, void* /*unused*/) { ::_exit(status); }, nullptr);
}

void JobThread::run(Job job) {
  const std::lock_guard lock(queue_->mutex);
  if (!std::exchange(queue_->started, true)) start_background_thread([queue = queue_] { queue->serve(); });
  queue_->jobs.push_back(std::move(job));
  queue_->changed.notify_one();
}

}  // namespace tensord::daemon
