#pragma once

#include <functional>
#include <memory>

#include "base/fd.hpp"
#include "base/time.hpp"

namespace boost::asio {
class io_context;
}

// The daemon's event loop, which is Boost.Asio behind a small interface. The interface keeps Asio's headers out of the
// rest of the daemon, and lets a fuzzer turn the loop by hand.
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

// One thread runs every callback, so the daemon's parts need no lock. Only post() and work() may be called from other
// threads. Nothing catches what a callback throws, so a bug ends the daemon with the stack on which it happened.
class EventLoop {
 public:
  explicit EventLoop(unsigned workers);
  ~EventLoop();

  // Returns after stop(). It polls for up to `spin` before each sleep, while that pays.
  void run(Nanos spin, Polled& polled);
  void stop();
  // Waits for the work under way, and drops the rest.
  void stop_workers();

  // For the first SIGTERM or SIGINT.
  void on_termination(std::function<void(int signal)> callback);
  // For each SIGHUP.
  void on_hangup(Task callback);
  // Runs a task on the loop's thread, after the present callback.
  void post(Task task);
  // Runs a slow task on a thread that gives way to the loop's.
  void work(Task task);

  // For the files of this folder.
  [[nodiscard]] boost::asio::io_context& context();

 private:
  struct State;
  std::unique_ptr<State> state_;
};

// Calls back when a descriptor is ready, and leaves the reading and writing to its owner, since Asio's own operations
// cannot pass descriptors. The descriptor must outlive the watch, and becomes non-blocking.
//
// A callback may come although nothing is ready, and may destroy the watch. None comes after that.
class Watch {
 public:
  Watch(EventLoop& loop, int fd, Task on_readable, Task on_writable = {});
  Watch(const Watch&) = delete;
  Watch& operator=(const Watch&) = delete;
  ~Watch();

  // Each asks for one callback, which also comes if the descriptor is ready already.
  void await_readable();
  void await_writable();

 private:
  struct State;
  std::shared_ptr<State> state_;
};

// Calls back at an instant.
//
// Asio waits for it, but it is a timerfd and no steady_timer. Once one of those has been used, Asio's reactor wakes
// every five minutes for good, and an idle daemon promises to have no timer.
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
