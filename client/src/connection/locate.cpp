#include "connection/locate.hpp"

#include <filesystem>

#include "base/fail.hpp"
#include "base/interrupt.hpp"
#include "base/scheduler.hpp"
#include "base/text.hpp"
#include "connection/launch.hpp"
#include "connection/time_limit.hpp"
#include "wire/socket.hpp"
#include "wire/socket_path.hpp"

namespace tensord::detail {
namespace {

// What a daemon gets to start or to answer if the timeout is 0.
constexpr Nanos kTimeToStart = 10 * kSecond;
constexpr int kMostGreetings = 8;

// So that the client can connect again after a chdir, unless the result is too long for a socket.
std::string absolute_if_short(const std::string& path) {
  constexpr std::size_t kLongestSocketPath = 107;
  std::error_code error;
  std::string absolute = std::filesystem::absolute(path, error);
  return error || absolute.size() > kLongestSocketPath ? path : absolute;
}

}  // namespace

void reach_daemon(const std::string& socket, Nanos timeout,
                  const std::function<void(Fd, const std::string&, Nanos)>& greet) {
  const std::string given = socket.empty() ? wire::socket_from_environment() : socket;
  const Nanos start = monotonic_now();
  Nanos answer_by = timeout == 0 ? start + kTimeToStart : later_by(later_by(start, timeout), kGrace);
  // A call that connects again keeps its own timeout.
  if (call_context().limit.grace != 0) {
    const CallContext::Limit limit = TimeLimit::begin_wait(start);
    answer_by = std::min(answer_by, later_by(std::max(limit.deadline, start), limit.grace));
  }
  const Nanos appear_by = given.empty() ? answer_by : std::min(answer_by, later_by(start, timeout));

  std::string problem;
  bool listens = false;
  const auto try_once = [&](const std::string& path) {
    Fd connected = wire::connect_at_once(path);
    while (!connected && errno == EAGAIN) {
      if (monotonic_now() >= answer_by)
        fail(Code::unavailable, "cannot use the daemon at ", quote(path), ": it takes no connections; is it stopped?");
      nap(10 * kMillisecond);
      connected = wire::connect_at_once(path);
    }
    const int error = errno;
    listens = static_cast<bool>(connected);
    if (!connected && !wire::nobody_listens(error)) fail_system(cat("cannot connect to ", quote(path)), error);
    if (!connected) {
      problem = cat("no daemon at ", quote(path), ": ", describe_errno(error),
                    given.empty() ? "" : "; start one with tensord --socket PATH, or give a timeout to wait for it");
      return false;
    }
    try {
      greet(std::move(connected), absolute_if_short(path), answer_by);
      return true;
    } catch (const Error& failure) {
      if (failure.code() != Code::unavailable) throw;
      problem = cat("cannot use the daemon at ", quote(path), ": ", failure.what());
      return false;
    }
  };
  // A daemon that is killed during the greeting leaves its socket to the next.
  const auto try_path = [&](const std::string& path) {
    for (int attempt = 0; attempt < kMostGreetings; ++attempt) {
      if (try_once(path)) return true;
      if (!listens || monotonic_now() >= answer_by) break;
    }
    return false;
  };

  for (Nanos pause = kMillisecond;; pause = std::min(2 * pause, kSleepSlice)) {
    if (try_path(given.empty() ? wire::kSystemSocket : given)) return;
    if (given.empty()) {
      if (monotonic_now() >= answer_by) break;
      const std::string own = wire::user_socket();
      if (try_path(own)) return;
      if (monotonic_now() >= answer_by) break;
      launch_daemon(own, answer_by);
      if (try_path(own)) return;
    }
    const Nanos left = time_until(appear_by, monotonic_now());
    if (left == 0) break;
    nap(std::min(pause, left));
  }
  fail(Code::unavailable, problem);
}

}  // namespace tensord::detail
