#pragma once

#include <atomic>
#include <optional>

#include "daemon/common/job_thread.hpp"
#include "wire/messages.hpp"

namespace tensord::daemon {

// A thread for a disk's jobs, which tells when one of them has got nowhere for a long time, and when that is over. It
// has no timer while it has no job. For the loop's thread.
class WatchedThread {
 public:
  using Progress = std::function<void()>;
  // It must own all that it uses. An Error from it goes to `done`, which runs on the loop.
  using Job = std::function<void(const Progress&)>;
  using Done = std::function<void(const std::optional<wire::Failure>&)>;

  // `on_change` follows each change of is_stalled().
  WatchedThread(EventLoop& loop, Task on_change);

  void run(Job job, Done done, Nanos patience);
  [[nodiscard]] bool is_stalled() const { return stalled_; }

 private:
  void look();

  JobThread thread_;
  Task on_change_;
  Alarm alarm_;
  std::shared_ptr<std::atomic<Nanos>> last_progress_ = std::make_shared<std::atomic<Nanos>>();
  std::size_t jobs_ = 0;
  Nanos patience_ = 0;
  bool stalled_ = false;
};

}  // namespace tensord::daemon
