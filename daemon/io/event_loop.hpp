#pragma once

#include <functional>
#include <memory>

#include "base/fd.hpp"
#include "base/time.hpp"

// epoll for descriptors, and Boost.Asio for workers and signals. Asio's reactor would make one more system call for
// each request, because it can wait for a socket without reading it only by arming it again.
namespace tensord::daemon {

using Task = std::function<void()>;

// Work that arrives in shared memory, and so only while the loop is polling for it.
class Polled {
 public:
  // Returns whether there was any.
  virtual bool poll() = 0;
  // Comes before each sleep.
  virtual void stop_polling() = 0;

 protected:
  ~Polled() = default;
};

// One thread runs every callback. Only post() and work() may be called from others.
class EventLoop {
 public:
  explicit EventLoop(unsigned workers);
  ~EventLoop();

  // Returns after stop(). It polls for up to `spin` before each sleep, while that pays.
  void run(Nanos spin, Polled& polled);
  void stop() { stopped_ = true; }
  // Waits for the work under way, and drops the rest.
  void stop_workers();

  void on_termination(std::function<void(int signal)> callback);
  // For each SIGHUP.
  void on_hangup(Task callback);
  void post(Task task);
  // Runs a slow task on a thread that gives way to the loop's.
  void work(Task task);

 private:
  friend class Watch;
  struct Threads;

  // Returns whether it called anyone back.
  bool dispatch(int milliseconds);

  Fd epoll_;
  bool stopped_ = false;
  std::unique_ptr<Threads> threads_;
};

// Calls back when a descriptor, which outlives it, is ready. It may be destroyed inside a callback.
class Watch {
 public:
  Watch(EventLoop& loop, int fd, Task on_readable, Task on_writable = {});
  Watch(const Watch&) = delete;
  Watch& operator=(const Watch&) = delete;
  ~Watch();

  // Each asks for one callback.
  void await_readable();
  void await_writable();

 private:
  friend class EventLoop;
  struct State;
  std::shared_ptr<State> state_;
};

// Calls back at an instant.
class Alarm {
 public:
  Alarm(EventLoop& loop, Task on_time);

  // Replaces the instant set before. kNever turns it off.
  void set(Nanos instant);
  [[nodiscard]] Nanos instant() const { return instant_; }

 private:
  Fd timer_;
  Watch watch_;
  Nanos instant_ = kNever;
};

}  // namespace tensord::daemon
