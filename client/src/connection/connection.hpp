#pragma once

#include <memory>
#include <mutex>
#include <optional>

#include "base/spin.hpp"
#include "connection/call_clock.hpp"
#include "connection/line.hpp"
#include "connection/pending_calls.hpp"
#include "shared/mailbox.hpp"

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
  [[nodiscard]] bool lost() const { return line_.lost(); }
  // The same, but without waiting for a call to find out. It makes system calls at most once in a millisecond.
  [[nodiscard]] bool found_lost();
  // Whether the daemon is gone, for certain and now.
  [[nodiscard]] bool found_gone();
  // Whether the daemon has left a question unanswered for this long.
  [[nodiscard]] bool is_silent_for(Nanos duration) const;
  // Whether a call that has thrown may yet share a buffer, which the ledger would not show so far.
  [[nodiscard]] bool in_doubt() const { return in_doubt_.load(std::memory_order_acquire); }
  // The pools of the daemon that has resumed it, once for each time.
  [[nodiscard]] bool has_resumed() const { return line_.has_resumed(); }
  std::optional<std::vector<wire::Pool>> take_resumption();
  [[nodiscard]] const Address& address() const { return line_.address(); }
  [[nodiscard]] std::vector<std::string> features() const;

  // Around fork(). The child must not destroy this object, since threads that it lacks may have been in it. It gets the
  // parent's presence.
  void lock_for_fork() { mutex_.lock(); }
  void unlock_in_parent() { mutex_.unlock(); }
  MappedFile abandon_in_child() noexcept;

 private:
  using Guard = std::unique_lock<std::mutex>;

  void require_open(const PendingCall& pending) const;
  [[nodiscard]] bool is_sent(const PendingCall& pending) const {
    return line_.socket() && pending.sent_on == line_.socket();
  }
  bool send(Guard& lock, PendingCall& pending, const std::string& frame, std::span<const int> descriptors);
  void collect_posted(Guard& lock, PendingCall& pending);
  Nanos watch_clock(PendingCall& pending, CallClock& clock, bool& told_to_expire);
  void await(Guard& lock, PendingCall& pending, Nanos until, bool just_sent);
  bool read(Guard& lock, const std::shared_ptr<DaemonSocket>& socket, Nanos until, bool just_sent);
  void deliver(DaemonSocket& socket, Response response);
  void answer(PendingCall& pending, Response response);
  void end_call(PendingCall& pending) noexcept;
  void hand_over() noexcept;
  void finish_sending_later() noexcept;

  shared::Mailbox& mailbox_;
  std::atomic<Nanos> lifeline_seen_ = 0;
  std::atomic<bool> in_doubt_ = false;

  mutable std::mutex mutex_;
  Line line_;
  PendingCalls calls_;
  Silence silence_;
  std::string refusal_;  // Why the daemon closed the socket, if that was for a limit.
  std::uint64_t last_id_ = 0;
  std::uint64_t doubts_ = 0;
  std::vector<std::uint64_t> received_;
  std::vector<std::uint64_t> retired_;  // From replies that nobody was waiting for.
  bool calls_aborted_ = false;
  bool hung_up_ = false;
  bool left_behind_ = false;
  bool sends_in_background_ = false;
  // Each spinner belongs to whoever has set the flag before it. That thread never checks for an interrupt: doing so may
  // wait for a language's global lock, whose holder may be waiting to read.
  bool reading_ = false;
  Spinner socket_spinner_;
  bool posting_ = false;
  Spinner mailbox_spinner_;
};

}  // namespace tensord::detail
