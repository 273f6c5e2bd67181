#include "session/fence_watcher.hpp"

#include <pthread.h>

#include <algorithm>
#include <condition_variable>

#include "base/parallel.hpp"
#include "session/fork.hpp"
#include "session/session.hpp"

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
    if (std::ranges::count(sessions_, session) == 0) sessions_.push_back(std::move(session));
    pause_ = kShortestPause;
    if (!started_) start_background_thread([this] { run(); });
    started_ = true;
    added_.notify_one();
  }

  // The driver shuts down at exit, and must not be called meanwhile.
  void stop() {
    const std::lock_guard lock(polling_);
    stopped_ = true;
  }

 private:
  void run() {
    ::pthread_setname_np(::pthread_self(), "tensord-fences");
    while (true) {
      std::unique_lock lock(mutex_);
      added_.wait(lock, [this] { return !sessions_.empty(); });
      const auto pause = std::exchange(pause_, std::min(pause_ + pause_ / 2, kLongestPause));
      added_.wait_for(lock, pause);
      std::vector<std::shared_ptr<Session>> sessions = std::exchange(sessions_, {});
      lock.unlock();

      {
        const std::lock_guard polling(polling_);
        if (stopped_) return;
        std::erase_if(sessions, [](const auto& session) { return session->release_finished(); });
      }
      lock.lock();
      for (const auto& session : sessions) {
        if (std::ranges::count(sessions_, session) == 0) sessions_.push_back(session);
      }
    }
  }

  const std::uint32_t forks_ = fork_depth.load(std::memory_order_relaxed);
  std::mutex mutex_;
  std::condition_variable added_;
  std::vector<std::shared_ptr<Session>> sessions_;
  std::chrono::microseconds pause_ = kShortestPause;
  bool started_ = false;
  std::mutex polling_;
  bool stopped_ = false;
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
