#pragma once

#include <tensord/options.hpp>

#include "base/call_context.hpp"

namespace tensord::detail {

// How long after its timeout a call bears with a daemon that says nothing.
inline constexpr Nanos kGrace = 3 * kSecond;
// The same for a call whose timeout is 0, or that has none to give.
inline constexpr Nanos kPatience = 30 * kSecond;

// Makes a call's timeout known to all the requests that it takes. The outermost counts.
class TimeLimit {
 public:
  explicit TimeLimit(Nanos timeout, Nanos grace_without_timeout = kPatience)
      : limit_(call_context().limit), outermost_(limit_.grace == 0) {
    if (outermost_) limit_ = {timeout, timeout == 0 ? grace_without_timeout : kGrace};
  }
  explicit TimeLimit(Seconds timeout, Nanos grace_without_timeout = kPatience)
      : TimeLimit(from_seconds(timeout.count()), grace_without_timeout) {}
  TimeLimit(const TimeLimit&) = delete;
  TimeLimit& operator=(const TimeLimit&) = delete;
  ~TimeLimit() {
    if (outermost_) limit_.grace = 0;
  }

  // The limit in force. Its time runs from the call's first wait, so that a call which never waits reads no clock.
  static CallContext::Limit begin_wait(Nanos now) {
    CallContext::Limit& limit = call_context().limit;
    if (limit.deadline == 0) limit.deadline = later_by(now, limit.timeout);
    return limit;
  }

 private:
  CallContext::Limit& limit_;
  const bool outermost_;
};

}  // namespace tensord::detail
