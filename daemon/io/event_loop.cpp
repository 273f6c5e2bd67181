#include "daemon/io/event_loop.hpp"

#include <sched.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/timerfd.h>

#include <boost/asio/post.hpp>
#include <boost/asio/signal_set.hpp>
#include <boost/asio/thread_pool.hpp>

#include "base/descriptors.hpp"
#include "base/fail.hpp"
#include "base/spin.hpp"

namespace tensord::daemon {
namespace {

namespace asio = boost::asio;

void give_way_to_requests() {
  thread_local bool done = false;
  if (std::exchange(done, true)) return;
  const sched_param unused{};
  ::sched_setscheduler(0, SCHED_BATCH, &unused);
}

Fd new_timer() {
  Fd timer(::timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC | TFD_NONBLOCK));
  if (!timer) fail_errno("cannot make a timer");
  return timer;
}

}  // namespace

// Shared with dispatch(), because one callback may destroy a watch that is also ready.
struct Watch::State : std::enable_shared_from_this<State> {
  State(int epoll_of_loop, int watched, Task readable, Task writable)
      : epoll(epoll_of_loop), fd(watched), on_readable(std::move(readable)), on_writable(std::move(writable)) {}

  // epoll reports a hang-up even if it is asked for nothing, but with EPOLLONESHOT only once.
  bool tell_epoll(int operation) {
    registered = awaited;
    epoll_event event{.events = awaited != 0 ? awaited : std::uint32_t{EPOLLONESHOT}, .data = {.ptr = this}};
    return ::epoll_ctl(epoll, operation, fd, &event) == 0;
  }

  void await(std::uint32_t direction) {
    awaited |= direction;
    if ((registered & direction) == 0) tell_epoll(EPOLL_CTL_MOD);
  }

  // A callback that asks for the next one leaves epoll as it is.
  void call_back(std::uint32_t ready) {
    const auto call = [&](std::uint32_t direction, const Task& callback) {
      if (fd < 0 || (awaited & direction) == 0 || (ready & (direction | EPOLLHUP | EPOLLERR)) == 0) return;
      awaited &= ~direction;
      callback();
    };
    call(EPOLLOUT, on_writable);
    call(EPOLLIN, on_readable);
    if (fd >= 0 && registered != awaited) tell_epoll(EPOLL_CTL_MOD);
  }

  const int epoll;
  int fd;  // -1 once the watch is gone.
  const Task on_readable;
  const Task on_writable;
  std::uint32_t awaited = 0;
  std::uint32_t registered = 0;
};

Watch::Watch(EventLoop& loop, int fd, Task on_readable, Task on_writable)
    : state_(std::make_shared<State>(loop.epoll_.get(), fd, std::move(on_readable), std::move(on_writable))) {
  if (!state_->tell_epoll(EPOLL_CTL_ADD)) fail_errno("cannot watch a descriptor");
}

Watch::~Watch() { ::epoll_ctl(state_->epoll, EPOLL_CTL_DEL, std::exchange(state_->fd, -1), nullptr); }

void Watch::await_readable() { state_->await(EPOLLIN); }
void Watch::await_writable() { state_->await(EPOLLOUT); }

// The other threads, and what they have posted to the loop's.
struct EventLoop::Threads {
  Threads(EventLoop& loop, unsigned count) : watch(loop, bell.get(), [this] { run_posted(); }), workers(count) {
    watch.await_readable();
  }

  void run_posted() {
    eventfd_t rings = 0;
    ::eventfd_read(bell.get(), &rings);
    watch.await_readable();
    std::unique_lock lock(mutex);
    const std::vector<Task> due = std::exchange(posted, {});
    lock.unlock();
    for (const Task& task : due) task();
  }

  std::mutex mutex;
  std::vector<Task> posted;
  Fd bell = new_eventfd();
  Watch watch;
  asio::thread_pool workers;
  asio::signal_set signals{workers, SIGTERM, SIGINT};
  asio::signal_set hangups{workers, SIGHUP};
};

EventLoop::EventLoop(unsigned workers) : epoll_(new_epoll()), threads_(std::make_unique<Threads>(*this, workers)) {}
EventLoop::~EventLoop() { stop_workers(); }

void EventLoop::run(Nanos spin, Polled& polled) {
  const auto look = [&] {
    const bool any = polled.poll();
    return dispatch(0) || any;
  };
  for (Spinner spinner(spin); !stopped_;) {
    if (spinner.poll(look)) continue;
    polled.stop_polling();
    dispatch(-1);
  }
}

bool EventLoop::dispatch(int milliseconds) {
  constexpr int kAtOnce = 32;
  std::array<epoll_event, kAtOnce> events;
  const int count = ::epoll_wait(epoll_.get(), events.data(), kAtOnce, milliseconds);
  if (count <= 0) return false;
  std::array<std::shared_ptr<Watch::State>, kAtOnce> ready;
  for (int index = 0; index < count; ++index)
    ready[index] = static_cast<Watch::State*>(events[index].data.ptr)->shared_from_this();
  for (int index = 0; index < count && !stopped_; ++index) ready[index]->call_back(events[index].events);
  return true;
}

void EventLoop::stop_workers() {
  threads_->workers.stop();
  threads_->workers.join();
}

void EventLoop::on_termination(std::function<void(int)> callback) {
  threads_->signals.async_wait(
      [this, callback = std::move(callback)](const boost::system::error_code& error, int signal) {
        if (!error) post([callback, signal] { callback(signal); });
      });
}

void EventLoop::on_hangup(Task callback) {
  threads_->hangups.async_wait(
      [this, callback = std::move(callback)](const boost::system::error_code& error, int /*signal*/) {
        if (error) return;
        post(callback);
        on_hangup(callback);
      });
}

void EventLoop::post(Task task) {
  const std::lock_guard lock(threads_->mutex);
  threads_->posted.push_back(std::move(task));
  ::eventfd_write(threads_->bell.get(), 1);
}

void EventLoop::work(Task task) {
  asio::post(threads_->workers, [task = std::move(task)] {
    give_way_to_requests();
    task();
  });
}

Alarm::Alarm(EventLoop& loop, Task on_time)
    : timer_(new_timer()), watch_(loop, timer_.get(), [this, on_time = std::move(on_time)] {
        std::uint64_t expirations = 0;
        const bool due = ::read(timer_.get(), &expirations, sizeof expirations) > 0;
        watch_.await_readable();
        if (!due) return;
        instant_ = kNever;
        on_time();
      }) {
  watch_.await_readable();
}

void Alarm::set(Nanos instant) {
  if (std::exchange(instant_, instant) == instant) return;
  // To the kernel, 0 means off.
  const itimerspec setting{.it_value = to_timespec(instant == kNever ? 0 : std::max<Nanos>(instant, 1))};
  ::timerfd_settime(timer_.get(), TFD_TIMER_ABSTIME, &setting, nullptr);
}

}  // namespace tensord::daemon
