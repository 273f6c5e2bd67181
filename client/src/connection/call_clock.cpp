#include "connection/call_clock.hpp"

#include <algorithm>

#include "base/fail.hpp"
#include "base/text.hpp"
#include "connection/time_limit.hpp"

namespace tensord::detail {

std::optional<Nanos> CallClock::look(Silence& silence, Nanos now) {
  if (limit_.grace == 0) {
    deadline_ = later_by(now, timeout_);
    limit_ = TimeLimit::begin_wait(now);
    limit_.deadline = std::max(limit_.deadline, deadline_);
  }
  const Nanos before_asking = std::min(limit_.grace / 8, kSecond);
  const Nanos time_to_ask = later_by(std::max(limit_.deadline, silence.answered()), before_asking);
  if (now < time_to_ask) return time_to_ask;
  if (!silence.has_asked()) silence.ask(now);

  // The question gets its time in full.
  const Nanos end = std::max(later_by(limit_.deadline, limit_.grace), silence.asked() + limit_.grace - before_asking);
  if (now < end) return end;
  // To be this late, the process must have stood still itself, and the daemon may have been frozen with it.
  constexpr Nanos kLate = 500 * kMillisecond;
  if (now < end + kLate || std::exchange(excused_, true)) return std::nullopt;
  silence.ask(now);
  return now + limit_.grace - before_asking;
}

Nanos CallClock::timeout_left(Nanos now) const {
  return timeout_ == 0 || limit_.grace == 0 ? timeout_ : std::max<Nanos>(time_until(deadline_, now), 1);
}

Nanos CallClock::time_to_expire() const {
  constexpr Nanos kTimeToAnswer = 250 * kMillisecond;
  return timeout_ == 0 ? kNever : later_by(deadline_, kTimeToAnswer);
}

void CallClock::count_attempt(Nanos now, bool to_blame) {
  constexpr unsigned kMostAttempts = 20;
  attempts_ = now - std::exchange(last_attempt_, now) > kSecond || !to_blame ? 0 : attempts_ + 1;
  if (attempts_ == kMostAttempts) fail(Code::unavailable, "the daemon keeps closing the connection; see its log");
}

void CallClock::note_socket(bool has_socket, Nanos now, const std::string& path) {
  without_socket_since_ = has_socket ? kNever : std::min(without_socket_since_, now);
  if (now >= later_by(without_socket_since_, kPatience))
    fail(Code::unavailable, "cannot reach the daemon at ", quote(path), " again");
}

}  // namespace tensord::detail
