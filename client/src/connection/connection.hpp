#pragma once

#include <memory>
#include <optional>

#include "base/spin.hpp"
#include "connection/call_clock.hpp"
#include "connection/line.hpp"
#include "connection/mailbox_caller.hpp"
#include "connection/pending_calls.hpp"

namespace tensord::detail {

// Calls from any number of threads and tasks, without a thread of its own: one of the waiting callers reads for all.
// When the socket breaks, it connects again and repeats the unanswered calls. Only call() ever waits.
class Connection : public std::enable_shared_from_this<Connection> {
 public:
  // The ledger must stay mapped until it has hung up.
  Connection(Address address, Line::Parts parts, const MappedFile& ledger);

  // Returns the daemon's reply, which may be a failure. If it throws instead, the call may take effect, even later, but
  // leaves no hold behind. The descriptors go with each attempt, and stay the caller's. See TimeLimit for how long it
  // bears with a silent daemon.
  Response call(wire::Call call, std::span<const int> descriptors = {});
  // A request without a reply. It goes onto the lifeline, so it is not lost when the socket breaks or the daemon is
  // killed, and it is handled before any later call. Returns false if the daemon is gone.
  bool notify(wire::Call request) noexcept;
  // The same for a Fork, which also fails if the lifeline is full.
  bool send_fork(const wire::Fork& fork, std::span<const int> descriptors) noexcept;
  // Tells the daemon to look at the ledger.
  [[gnu::noinline]] void signal_release() noexcept;

  // Calls in flight throw `closed`.
  void abort_calls() noexcept;
  // Ends the client, and with it all its holds.
  [[gnu::noinline]] void hang_up() noexcept;
  // The next call then resumes.
  void break_socket() noexcept;

  // Whether the daemon that knew this client is gone, or the program has closed the client's descriptors.
  [[nodiscard]] bool lost() const { return status_.lost.load(std::memory_order_relaxed); }
  // The same, but without waiting for a call to find out. It makes system calls at most once in a millisecond.
  [[nodiscard]] bool found_lost();
  // Whether the daemon is gone, for certain and now.
  [[nodiscard]] bool found_gone();
  // The same, but it looks only if the connection is known to be lost.
  [[nodiscard]] bool gone() { return lost() && found_gone(); }
  // Whether the daemon has left a question unanswered for this long.
  [[nodiscard]] bool is_silent_for(Nanos duration) const;
  // Whether a call that has thrown may yet share a buffer, which the ledger would not show so far.
  [[nodiscard]] bool in_doubt() const { return in_doubt_.load(std::memory_order_acquire); }
  // The pools of the daemon that has resumed it, once for each time.
  [[nodiscard]] bool has_resumed() const { return status_.resumed.load(std::memory_order_acquire); }
  std::optional<std::vector<wire::Pool>> take_resumption();
  [[nodiscard]] const Address& address() const { return address_; }
  [[nodiscard]] std::vector<std::string> features() const;

  // Around fork(). The child must not destroy this object, since threads that it lacks may have been in it. It gets the
  // parent's presence.
  [[nodiscard]] ConnectionLock lock_for_fork() { return ConnectionLock(mutex_); }
  MappedFile abandon_in_child(ConnectionLocked lock) noexcept;

 private:
  struct State {
    Silence silence;
    std::string refusal;  // Why the daemon closed the socket, if that was for a limit.
    bool calls_aborted = false;
    bool hung_up = false;
    bool left_behind = false;
    bool sends_in_background = false;
    // A call is reading for all. Its thread does not check for an interrupt meanwhile: doing so may wait for a
    // language's global lock, whose holder may be waiting to read.
    bool reading = false;
  };

  void require_open(ConnectionLocked lock, const PendingCall& pending) const;
  [[nodiscard]] bool is_sent(ConnectionLocked lock, const PendingCall& pending) const {
    return pending.sent_on && pending.sent_on == line_(lock).socket();
  }
  bool send(ConnectionLock& lock, PendingCall& pending, const std::string& frame, std::span<const int> descriptors);
  void ask_for_status(ConnectionLocked lock);
  Nanos watch_clock(ConnectionLocked lock, PendingCall& pending, CallClock& clock, bool& told_to_expire);
  void await(ConnectionLock& lock, PendingCall& pending, Nanos until, bool just_sent);
  bool read(ConnectionLock& lock, const std::shared_ptr<DaemonSocket>& socket, Nanos until, bool just_sent);
  void deliver(ConnectionLocked lock, DaemonSocket& socket, Response response);
  void end_call(ConnectionLocked lock, PendingCall& pending) noexcept;
  void hand_over(ConnectionLocked lock) noexcept;
  void finish_sending_later(ConnectionLocked lock) noexcept;

  const Address address_;
  LineStatus status_;
  std::atomic<Nanos> lifeline_seen_ = 0;
  std::atomic<bool> in_doubt_ = false;

  mutable ConnectionMutex mutex_;
  Guarded<Line, ConnectionLocked> line_;
  Guarded<PendingCalls, ConnectionLocked> calls_;
  Guarded<State, ConnectionLocked> state_;
  MailboxCaller mailbox_;
  Spinner socket_spinner_;  // It belongs to the call that is reading.
};

}  // namespace tensord::detail
