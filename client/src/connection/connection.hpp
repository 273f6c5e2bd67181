#pragma once

#include <condition_variable>
#include <memory>
#include <mutex>
#include <optional>

#include "base/mapped_file.hpp"
#include "base/spin.hpp"
#include "connection/link.hpp"
#include "shared/mailbox.hpp"

namespace tensord::detail {

// Calls from any number of threads, over one link at a time and without a thread of its own: one of the waiting callers
// reads for all. When the link breaks while the lifeline holds, it connects again and repeats the unanswered calls.
class Connection {
 public:
  struct Address {
    std::string path;
    std::string secret;
    Nanos spin = 0;
  };

  // Without a link it is lost from the start. The ledger must stay mapped.
  Connection(Address address, Fd lifeline, std::shared_ptr<Link> link, const MappedFile& ledger);

  // Returns the daemon's reply, which may be a failure. If it throws instead, the call may or may not have taken
  // effect, but has left no hold behind. The descriptors go with each attempt, and stay the caller's.
  Response call(wire::Call call, std::span<const int> descriptors = {});
  // A request without a reply. It goes onto the lifeline, so it is not lost when the link breaks or the daemon is
  // killed, and it is handled before any later call. Returns false if the daemon is gone.
  bool notify(wire::Call call, std::span<const int> descriptors = {}) noexcept;
  // Tells the daemon to look at the ledger. It never blocks.
  [[gnu::noinline]] void nudge() const noexcept;

  // Calls in flight throw `closed`.
  void abort_calls() noexcept;
  // Ends the client, and with it all its holds.
  [[gnu::noinline]] void hang_up() noexcept;
  // Whether the daemon that knew this client is gone.
  [[nodiscard]] bool lost() const { return lost_.load(std::memory_order_relaxed); }
  // The same, but without waiting for a call to find out. It makes a system call at most once in a millisecond.
  [[nodiscard]] bool found_lost();
  // The pools of the daemon that has resumed it, once for each time.
  [[nodiscard]] bool has_resumed() const { return resumed_.load(std::memory_order_acquire); }
  std::optional<std::vector<wire::Pool>> take_resumption();
  // The next call then resumes.
  void break_link() noexcept;
  [[nodiscard]] const Address& address() const { return address_; }

  // Around fork(). The child must not use or destroy this object afterwards: threads that it lacks may have been in it.
  void lock_for_fork() { mutex_.lock(); }
  void unlock_in_parent() { mutex_.unlock(); }
  void abandon_in_child() noexcept;

 private:
  struct Pending;

  void send(Link& link, std::string_view frame, std::uint64_t id, std::span<const int> descriptors = {});
  [[nodiscard]] bool may_post(const wire::Request& request) const;
  bool collect_posted(Pending& pending);
  void take_turn(std::unique_lock<std::mutex>& lock, Pending& pending);
  bool receive(Link& link);
  std::shared_ptr<Link> reconnect();
  [[nodiscard]] std::shared_ptr<Fd> lifeline() const;
  [[nodiscard]] bool lifeline_holds() const;

  const Address address_;
  shared::Mailbox& mailbox_;
  std::atomic<bool> lost_ = false;
  std::atomic<Nanos> lifeline_seen_ = 0;
  std::atomic<bool> resumed_ = false;
  std::mutex sending_;
  std::uint64_t last_notice_ = 0;

  mutable std::mutex mutex_;
  // Shared with the threads that are using it. Null once it has hung up.
  std::shared_ptr<Fd> lifeline_;
  std::vector<wire::Pool> resumed_pools_;
  std::condition_variable changed_;
  std::shared_ptr<Link> link_;
  std::string refusal_;  // Why the daemon closed the link, if that was for a limit.
  std::uint64_t last_id_ = 0;
  std::vector<Pending*> pending_;
  std::vector<std::uint64_t> received_;
  bool calls_aborted_ = false;
  bool hung_up_ = false;
  bool reading_ = false;
  // These belong to whoever is reading. That thread never checks for an interrupt: doing so may wait for a language's
  // global lock, whose holder may be waiting to read.
  Spinner spinner_;
  Nanos broken_since_ = kNever;
};

}  // namespace tensord::detail
