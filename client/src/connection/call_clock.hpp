#pragma once

#include <optional>
#include <string>

#include "base/call_context.hpp"

namespace tensord::detail {

// Tells a daemon that is busy with a request, as when it commits much memory, from one that has stopped answering. A
// call whose reply is overdue asks for the status, and gives up only if that goes unanswered too. All the calls of a
// connection share the question.
class Silence {
 public:
  [[nodiscard]] bool has_asked() const { return asked_ != kNever; }
  [[nodiscard]] Nanos asked() const { return asked_; }
  [[nodiscard]] Nanos answered() const { return answered_; }
  void ask(Nanos now) { asked_ = now; }
  // Any reply will do.
  void end() {
    if (std::exchange(asked_, kNever) != kNever) answered_ = monotonic_now();
  }

 private:
  Nanos asked_ = kNever;
  Nanos answered_ = 0;
};

// The times of one request, within the TimeLimit of its call.
class CallClock {
 public:
  // `timeout` is the request's own, or 0.
  explicit CallClock(Nanos timeout) : timeout_(timeout) {}

  // Comes before each wait. Asks the question if that is due, and returns when to look again, or nothing to give up.
  std::optional<Nanos> look(Silence& silence, Nanos now);
  // What is left of the request's timeout, for sending it again. It is 0 only if it was.
  [[nodiscard]] Nanos timeout_left(Nanos now) const;
  // A daemon counts a timeout from when it reads the request. This is when one that has read it late needs telling.
  [[nodiscard]] Nanos time_to_expire() const;
  // Throws `unavailable` unless it may be sent again. `to_blame` is whether it could be what broke its socket.
  void count_attempt(Nanos now, bool to_blame);
  // Throws `unavailable` once there has been no socket for long.
  void note_socket(bool has_socket, Nanos now, const std::string& path);

 private:
  const Nanos timeout_;
  Nanos deadline_ = kNever;
  CallContext::Limit limit_;
  bool excused_ = false;
  unsigned attempts_ = 0;
  Nanos last_attempt_ = 0;
  Nanos without_socket_since_ = kNever;
};

}  // namespace tensord::detail
