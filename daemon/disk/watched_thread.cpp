#include "daemon/disk/watched_thread.hpp"

#include "wire/failure.hpp"

namespace tensord::daemon {

WatchedThread::WatchedThread(EventLoop& loop, Task on_change)
    : thread_(loop), on_change_(std::move(on_change)), alarm_(loop, [this] { look(); }) {}

void WatchedThread::run(Job job, Done done, Nanos patience) {
  if (jobs_++ == 0) *last_progress_ = monotonic_now();
  patience_ = patience;
  if (!stalled_) alarm_.set(std::min(alarm_.instant(), *last_progress_ + patience_));
  thread_.run([this, job = std::move(job), done = std::move(done), last = last_progress_]() -> Task {
    const Progress progress = [&last] { *last = monotonic_now(); };
    std::optional<wire::Failure> failure;
    try {
      job(progress);
    } catch (const Error& error) {
      // A missing file is not a missing name, nor a read-only disk a missing right.
      failure = wire::failure_of(error.code() == Code::out_of_memory ? error.code() : Code::system, error.what());
    }
    progress();
    return [this, done, failure] {
      --jobs_;
      const bool was_stalled = std::exchange(stalled_, false);
      done(failure);
      if (was_stalled) on_change_();
      if (was_stalled || jobs_ == 0) look();
    };
  });
}

void WatchedThread::look() {
  const Nanos limit = jobs_ == 0 ? kNever : *last_progress_ + patience_;
  if (monotonic_now() < limit) return alarm_.set(limit);
  stalled_ = true;
  on_change_();
}

}  // namespace tensord::daemon
