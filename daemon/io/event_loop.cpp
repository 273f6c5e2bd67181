#include "daemon/io/event_loop.hpp"

#include <sched.h>
#include <sys/timerfd.h>

#include <boost/asio/executor_work_guard.hpp>
#include <boost/asio/io_context.hpp>
#include <boost/asio/posix/stream_descriptor.hpp>
#include <boost/asio/post.hpp>
#include <boost/asio/signal_set.hpp>
#include <boost/asio/thread_pool.hpp>

#include "base/fail.hpp"
#include "base/spin.hpp"

namespace tensord::daemon {

namespace asio = boost::asio;
using boost::system::error_code;

namespace {

// Naming it spares each wait the cost of Asio's polymorphic executor.
using Executor = asio::io_context::executor_type;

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

struct EventLoop::State {
  explicit State(unsigned worker_count) : workers(worker_count) {}

  // Runs the callbacks that are ready now, and returns whether there were any. io_context::poll() would go on for as
  // long as one socket is flooded, and what is Polled would not get its turn.
  bool run_ready() {
    if (context.poll_one() == 0) return false;
    in_round = true;
    asio::post(context, [this] { in_round = false; });
    while (in_round && context.poll_one() != 0) {
    }
    return true;
  }

  // Other threads only post, so its descriptors need no locks.
  asio::io_context context{BOOST_ASIO_CONCURRENCY_HINT_UNSAFE_IO};
  asio::executor_work_guard<Executor> until_stopped{context.get_executor()};
  asio::basic_signal_set<Executor> terminations{context, SIGTERM, SIGINT};
  asio::basic_signal_set<Executor> hangups{context, SIGHUP};
  asio::thread_pool workers;
  bool in_round = false;
  bool stopped = false;  // The context says so too, but under its lock.
};

EventLoop::EventLoop(unsigned workers) {
  try {
    state_ = std::make_unique<State>(workers);
  } catch (const boost::system::system_error& error) {
    fail_system("cannot start the event loop", error.code().value());
  }
}

EventLoop::~EventLoop() { stop_workers(); }

void EventLoop::run(Nanos spin, Polled& polled) {
  const auto look = [&] {
    const bool any = polled.poll();
    return state_->run_ready() || any;
  };
  for (Spinner spinner(spin); !state_->stopped;) {
    if (spinner.poll(look)) continue;
    polled.stop_polling();
    state_->context.run_one();
  }
}

void EventLoop::stop() {
  state_->stopped = true;
  state_->context.stop();
}

void EventLoop::stop_workers() {
  state_->workers.stop();
  state_->workers.join();
}

void EventLoop::on_termination(std::function<void(int)> callback) {
  state_->terminations.async_wait([callback = std::move(callback)](const error_code& error, int signal) {
    if (!error) callback(signal);
  });
}

void EventLoop::on_hangup(Task callback) {
  state_->hangups.async_wait([this, callback = std::move(callback)](const error_code& error, int /*signal*/) {
    if (error) return;
    on_hangup(callback);
    callback();
  });
}

void EventLoop::post(Task task) { asio::post(state_->context, std::move(task)); }

void EventLoop::work(Task task) {
  asio::post(state_->workers, [task = std::move(task)] {
    give_way_to_requests();
    task();
  });
}

asio::io_context& EventLoop::context() { return state_->context; }

// Shared with the waits, which Asio may complete after the watch has gone. The descriptor is then no longer open.
struct Watch::State : std::enable_shared_from_this<State> {
  using Descriptor = asio::posix::basic_stream_descriptor<Executor>;

  State(EventLoop& loop, Task readable, Task writable)
      : descriptor(loop.context()), on_readable(std::move(readable)), on_writable(std::move(writable)) {}

  void attach(int fd) {
    error_code error;
    if (descriptor.assign(fd, error); error) fail_system("cannot watch a descriptor", error.value());
  }

  void wait_to_read() {
    descriptor.async_wait(Descriptor::wait_read, [self = shared_from_this()](const error_code& error) {
      if (!self->descriptor.is_open()) return;
      if (error == asio::error::operation_aborted) return self->wait_to_read();
      self->awaits_readable = false;
      self->on_readable();
    });
  }

  void wait_to_write() {
    descriptor.async_wait(Descriptor::wait_write, [self = shared_from_this()](const error_code& /*error*/) {
      if (!self->descriptor.is_open()) return;
      self->awaits_writable = false;
      self->on_writable();
      // Asio never takes back its interest in writing, so from now on the daemon would wake whenever the other end has
      // read a reply. Starting afresh ends that. It aborts the wait to read, which then starts again.
      if (self->descriptor.is_open() && !self->awaits_writable) self->attach(self->descriptor.release());
    });
  }

  Descriptor descriptor;
  const Task on_readable;
  const Task on_writable;
  bool awaits_readable = false;
  bool awaits_writable = false;
};

Watch::Watch(EventLoop& loop, int fd, Task on_readable, Task on_writable)
    : state_(std::make_shared<State>(loop, std::move(on_readable), std::move(on_writable))) {
  state_->attach(fd);
}

// This takes it out of the reactor, which closing would not do while the store has a copy.
Watch::~Watch() { state_->descriptor.release(); }

void Watch::await_readable() {
  if (!std::exchange(state_->awaits_readable, true)) state_->wait_to_read();
}

void Watch::await_writable() {
  if (!std::exchange(state_->awaits_writable, true)) state_->wait_to_write();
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
