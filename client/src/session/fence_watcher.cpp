#include "session/fence_watcher.hpp"

#include <pthread.h>

#include <algorithm>
#include <condition_variable>

#include "base/parallel.hpp"
#include "session/session.hpp"
#include "threads/fork_exclusion.hpp"

namespace tensord::detail {
namespace {

// It polls, because it must notice whichever fence ends first, and a driver's callbacks never run after a fault.
constexpr std::chrono::microseconds kShortestPause(20);
constexpr std::chrono::microseconds kLongestPause(1000);

class Watcher {
 public:
  [[nodiscard]] bool is_of_this_process() const { return forks_ == fork_depth.load(std::memory_order_relaxed); }

  void add(std::shared_ptr<Session> session) {
    const std::lock_guard lock(mutex_);
    Work& work = work_(lock);
    work.add(std::move(session));
    work.pause = kShortestPause;
    if (!work.started) start_background_thread([this] { run(); });
    work.started = true;
    added_.notify_one();
  }

  // The driver shuts down at exit, and must not be called meanwhile.
  void stop() {
    const std::lock_guard lock(polling_);
    stopped_(lock) = true;
  }

 private:
  struct Work {
    void add(std::shared_ptr<Session> session) {
      if (std::ranges::count(sessions, session) == 0) sessions.push_back(std::move(session));
    }

    std::vector<std::shared_ptr<Session>> sessions;
    std::chrono::microseconds pause = kShortestPause;
    bool started = false;
  };
  class PollingMutex : public std::mutex {};

  void run() {
    ::pthread_setname_np(::pthread_self(), "tensord-fences");
    while (true) {
      std::unique_lock lock(mutex_);
      added_.wait(lock, [&] { return !work_(lock).sessions.empty(); });
      const auto pause = work_(lock).pause;
      work_(lock).pause = std::min(pause + pause / 2, kLongestPause);
      added_.wait_for(lock, pause);
      std::vector<std::shared_ptr<Session>> sessions = std::exchange(work_(lock).sessions, {});
      lock.unlock();

      {
        const std::lock_guard polling(polling_);
        if (stopped_(polling)) return;
        std::erase_if(sessions, [](const auto& session) { return session->release_finished(); });
      }
      lock.lock();
      for (const auto& session : sessions) work_(lock).add(session);
    }
  }

  const std::uint32_t forks_ = fork_depth.load(std::memory_order_relaxed);
  std::mutex mutex_;
  std::condition_variable added_;
  Guarded<Work, Held<std::mutex>> work_;
  PollingMutex polling_;
  Guarded<bool, Held<PollingMutex>> stopped_;
};

// Never destroyed. The child of a fork leaves its parent's alone and makes its own.
std::atomic<Watcher*> current = nullptr;

Watcher& watcher() {
  Watcher* found = current.load();
  if (found != nullptr && found->is_of_this_process()) return *found;
  auto made = std::make_unique<Watcher>();
  if (!current.compare_exchange_strong(found, made.get())) return *found;
  std::atexit([] {
    if (current.load()->is_of_this_process()) current.load()->stop();
  });
  return *made.release();
}

}  // namespace

void watch_fences(std::shared_ptr<Session> session) noexcept {
  try {
    watcher().add(std::move(session));
  } catch (const std::system_error&) {  // NOLINT(bugprone-empty-catch)
    // No thread can be started. The session still looks at its fences before each call to the daemon.
  }
}

}  // namespace tensord::detail
