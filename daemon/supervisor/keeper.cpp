#include "daemon/supervisor/keeper.hpp"

#include <fcntl.h>
#include <poll.h>
#include <sys/auxv.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/signalfd.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <filesystem>
#include <optional>

#include "base/text.hpp"
#include "daemon/common/log.hpp"
#include "daemon/supervisor/watchdog.hpp"
#include "wire/socket.hpp"

// NOLINTBEGIN(concurrency-mt-unsafe): the keeper has one thread.
namespace tensord::daemon {
namespace {

constexpr int kFirstInherited = 3;
// A daemon that has served for this long has recovered.
constexpr Nanos kSettled = 10 * kSecond;
constexpr Nanos kPausePerCrash = 10 * kMillisecond;
constexpr Nanos kLongestPause = kSecond;
constexpr Nanos kPauseAfterRefusal = 5 * kSecond;

// The rest of the line that starts with `key`.
std::optional<std::string> value_in(std::string_view message, std::string_view key) {
  const std::string lines = cat("\n", message, "\n");
  const std::size_t line = lines.find(cat("\n", key, "="));
  if (line == std::string::npos) return std::nullopt;
  const std::size_t start = line + key.size() + 2;
  return lines.substr(start, lines.find('\n', start) - start);
}

Fd catch_signals() {
  sigset_t caught;
  ::sigemptyset(&caught);
  for (const int signal : {SIGCHLD, SIGTERM, SIGINT, SIGHUP, SIGUSR2}) ::sigaddset(&caught, signal);
  ::sigprocmask(SIG_BLOCK, &caught, nullptr);
  // Whoever started this process may have had them ignored.
  for (const int signal : {SIGCHLD, SIGUSR2}) std::signal(signal, SIG_DFL);
  Fd signals(::signalfd(-1, &caught, SFD_CLOEXEC | SFD_NONBLOCK));
  if (!signals) fail_errno("cannot catch signals");
  return signals;
}

class Keeper {
 public:
  Keeper(std::string program, char** arguments, int listener, Fd config, Nanos watchdog, const Supervisor& above)
      : path_(std::move(program)), arguments_(arguments), listener_(listener), silence_(watchdog), above_(above) {
    if (config) store_[{static_cast<char>(Kept::config)}] = std::move(config);
  }

  int run() {
    while (!exit_status_) {
      if (daemon_ == 0 && monotonic_now() >= next_start_) try_to_start();
      std::array<pollfd, 2> ready{{{.fd = channel_.get(), .events = POLLIN}, {.fd = signals_.get(), .events = POLLIN}}};
      const Nanos next = std::min(daemon_ == 0 ? next_start_ : watchdog_.next_tick(), next_beat_);
      const timespec pause = to_timespec(time_until(next, monotonic_now()));
      ::ppoll(ready.data(), ready.size(), next != kNever ? &pause : nullptr, nullptr);
      if (ready[0].revents != 0) take_message();
      if (signalfd_siginfo signal{}; ready[1].revents != 0 && ::read(signals_.get(), &signal, sizeof signal) > 0) {
        on_signal(static_cast<int>(signal.ssi_signo));
      }
      const Nanos now = monotonic_now();
      if (daemon_ != 0 && watchdog_.barks(now)) on_silence();
      if (now >= next_beat_) beat(now);
    }
    return *exit_status_;
  }

 private:
  void try_to_start() {
    try {
      start();
    } catch (const Error& error) {
      if (!has_served_) throw;
      log::warning(error.what());
      next_start_ = monotonic_now() + kSecond;
    }
  }

  void start() {
    starting_.reset(falling_back_ ? -1 : ::open(path_.c_str(), O_PATH | O_CLOEXEC));
    std::array<int, 2> ends{};
    if (::socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends.data()) != 0)
      fail_errno("cannot start the daemon");
    channel_.reset(ends[0]);
    const Fd daemon_end(ends[1]);
    const pid_t keeper = ::getpid();
    const pid_t child = ::fork();
    if (child < 0) fail_errno("cannot start the daemon");
    if (child == 0) become_daemon(keeper, daemon_end.get());
    daemon_ = child;
    ready_since_ = kNever;
    aborted_ = false;
    // The first has nothing to lose, and its successor would be no quicker.
    watchdog_.allow(has_served_ ? time_to_start_ : kNever, monotonic_now());
  }

  // A watchdog above would end the keeper, and the contents with it. So it watches only the keeper.
  void beat(Nanos now) {
    above_.tell("WATCHDOG=1");
    next_beat_ = later_by(now, above_.heartbeat());
  }

  // SIGABRT first, which leaves a core file and marks the request that the daemon was stuck in.
  void on_silence() {
    if (std::exchange(aborted_, true)) return static_cast<void>(::kill(daemon_, SIGKILL));
    ::kill(daemon_, SIGABRT);
    ::kill(daemon_, SIGCONT);
    // It may only have much to take over.
    if (ready_since_ == kNever) time_to_start_ = later_by(time_to_start_, time_to_start_);
    log::at(log::Level::error, "the daemon has stopped answering; ending it");
  }

  [[noreturn]] void become_daemon(pid_t keeper, int channel) const {
    // Whoever kills the keeper means the whole service.
    if (::prctl(PR_SET_PDEATHSIG, SIGKILL) != 0 || ::getppid() != keeper) ::_exit(1);
    const int names_file = ::memfd_create("tensord-names", 0);
    std::map<int, std::string> inherited{
        {listener_, "listener"}, {channel, kKeeperChannel}, {names_file, kKeeperOwn}, {proven_.get(), kKeeperOwn}};
    for (const auto& [name, descriptor] : store_) inherited[descriptor.get()] = name;

    // In rising order, none is overwritten before it has been moved.
    std::string names;
    std::string program = path_;
    int place = kFirstInherited;
    int names_place = -1;
    for (const auto& [descriptor, name] : inherited) {
      if (descriptor < 0) continue;
      descriptor == place ? ::fcntl(place, F_SETFD, 0) : ::dup2(descriptor, place);
      if (descriptor == names_file) names_place = place;
      if (descriptor == proven_.get() && !starting_) program = cat("/proc/self/fd/", place);
      names += cat(names.empty() ? "" : ":", name);
      ++place;
    }
    if (names_file >= place) ::close(names_file);
    if (std::cmp_equal(::write(names_place, names.data(), names.size()), names.size())) {
      ::setenv(kKeeperVariable, cat(names_place).c_str(), 1);
      ::setenv("LISTEN_FDS", cat(place - kFirstInherited).c_str(), 1);
      ::setenv("LISTEN_PID", cat(::getpid()).c_str(), 1);
      ::setenv("WATCHDOG_PID", cat(::getpid()).c_str(), 1);
      ::unsetenv("WATCHDOG_USEC");
      if (silence_ != kNever) ::setenv("WATCHDOG_USEC", cat(silence_ / kMicrosecond).c_str(), 1);
      sigset_t none;
      ::sigemptyset(&none);
      ::sigprocmask(SIG_SETMASK, &none, nullptr);
      ::execv(program.c_str(), arguments_);
    }
    const std::string reason = describe_errno(errno);
    log::warning("cannot run ", quote(program), ": ", reason);
    ::_exit(1);
  }

  // Returns false if there is none.
  bool take_message() {
    std::array<char, 512> bytes{};
    wire::Received received = wire::receive_some(channel_.get(), bytes, false);
    if (received.closed) channel_.reset();
    if (received.bytes == 0) return false;
    const std::string_view message(bytes.data(), received.bytes);
    const std::string name = value_in(message, "FDNAME").value_or("");
    if (value_in(message, "FDSTOREREMOVE")) {
      store_.erase(name);
    } else if (!value_in(message, "FDSTORE")) {
      if (!value_in(message, "WATCHDOG")) above_.tell(std::string(message));
      if (value_in(message, "READY")) on_ready();
    } else if (received.descriptors && !received.descriptors->empty()) {
      store_[name] = std::move(received.descriptors->front());
    } else {
      log::warning("the keeper is out of descriptors, so a restart would lose something; raise ulimit -n");
    }
    // Any message will do, since a heartbeat may be far back in the queue.
    if (ready_since_ != kNever && !aborted_) watchdog_.allow(silence_, monotonic_now());
    return true;
  }

  void on_ready() {
    ready_since_ = std::min(ready_since_, monotonic_now());
    has_served_ = true;
    falling_back_ = false;
    if (starting_) proven_ = std::move(starting_);
    if (std::exchange(owes_hangup_, false)) ::kill(daemon_, SIGHUP);
  }

  void on_signal(int signal) {
    if (signal == SIGCHLD) return reap();
    stopping_ = stopping_ || signal == SIGTERM || signal == SIGINT;
    if (daemon_ == 0) {
      if (stopping_) exit_status_ = 0;
      next_start_ = 0;
    } else if (signal == SIGHUP && ready_since_ == kNever) {
      // It would die of it.
      owes_hangup_ = true;
    } else {
      // The daemon does not catch SIGUSR2: an upgrade is a death like any other.
      ::kill(daemon_, signal);
      if (signal != SIGHUP) ::kill(daemon_, SIGCONT);
    }
  }

  // As a container's first process it has other children too.
  void reap() {
    int status = 0;
    for (pid_t ended = 0; (ended = ::waitpid(-1, &status, WNOHANG)) > 0;) {
      if (ended != daemon_) continue;
      owes_hangup_ = false;
      while (channel_ && take_message()) {
      }
      daemon_ = 0;
      on_death(WIFSIGNALED(status) ? WTERMSIG(status) : 0, WIFEXITED(status) ? WEXITSTATUS(status) : 0);
    }
  }

  void on_death(int signal, int status) {
    const bool served = ready_since_ != kNever;
    const bool on_purpose =
        signal == SIGUSR2 || signal == SIGTERM || signal == SIGINT || (signal == SIGKILL && served && !aborted_);
    if (stopping_ || (signal == 0 && (status == 0 || !has_served_))) {
      exit_status_ = signal == 0 || on_purpose ? status : 128 + signal;
      return;
    }

    const Nanos now = monotonic_now();
    const bool was_fallback = std::exchange(falling_back_, !served && !on_purpose && !falling_back_);
    next_start_ = now;
    if (signal == 0 && !served) {
      // It has refused what it found, and said why. Ending now would destroy that.
      if (was_fallback) next_start_ += kPauseAfterRefusal;
      return log::warning(was_fallback ? "the daemon cannot start; its contents are kept while the keeper tries again"
                                       : "the daemon cannot start; trying the program that served last");
    }

    if (served && (on_purpose || now - ready_since_ >= kSettled)) crashes_ = 0;
    // It never gives up, which would destroy the contents.
    if (!on_purpose) ++crashes_;
    if (crashes_ > 1) next_start_ += std::min(crashes_ * kPausePerCrash, kLongestPause);
    if (signal == SIGUSR2) return log::info("starting ", quote(path_), " in the daemon's place");
    log::at(log::Level::error, "the daemon has died ",
            signal != 0 ? cat("of signal ", signal) : cat("with status ", status), "; starting it again");
  }

  const std::string path_;
  char** const arguments_;
  const int listener_;
  const Nanos silence_;
  const Supervisor& above_;
  const Fd signals_ = catch_signals();
  std::map<std::string, Fd> store_;

  // The program that served last, which stays even when its file is replaced, and the one that is being tried.
  Fd proven_{::open("/proc/self/exe", O_PATH | O_CLOEXEC)};
  Fd starting_;
  bool falling_back_ = false;

  pid_t daemon_ = 0;
  Fd channel_;
  Nanos ready_since_ = kNever;
  bool has_served_ = false;
  bool owes_hangup_ = false;
  bool stopping_ = false;
  unsigned crashes_ = 0;
  Nanos next_start_ = 0;
  std::optional<int> exit_status_;

  Watchdog watchdog_;
  Nanos time_to_start_ = later_by(silence_, silence_);
  bool aborted_ = false;
  Nanos next_beat_ = above_.heartbeat() == kNever ? kNever : 0;
};

}  // namespace

// Not /proc/self/exe, which is past any link that an upgrade turns to another version.
std::string own_program() {
  std::error_code ignored;
  return std::filesystem::absolute(reinterpret_cast<const char*>(::getauxval(AT_EXECFN)), ignored);  // NOLINT(*-to-ptr)
}

int keep_daemon(const std::string& program, char** arguments, int listener, Fd config, Nanos watchdog,
                const Supervisor& above) {
  raise_descriptor_limit();
  ::prctl(PR_SET_NAME, "tensord-keeper");
  return Keeper(program, arguments, listener, std::move(config), watchdog, above).run();
}

}  // namespace tensord::daemon
// NOLINTEND(concurrency-mt-unsafe)
