#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <vector>

#include "base/kept_fd.hpp"
#include "base/scheduler.hpp"
#include "base/spin.hpp"
#include "shared/link.hpp"
#include "threads/session_lock.hpp"

namespace tensord::detail {

class Borrower;
class ChannelLink;

// How one end waits for its links and for the daemon: by polling, on a futex, or in epoll. One thread at a time
// goes through begin(), wait() and end().
//
// With a single link it sleeps on that link's wake word, which is the quickest wake-up that the kernel has. Otherwise,
// and for an event loop, each peer wakes it through their own socket, so that none can keep another's wake-up from it.
class Sleeper {
 public:
  Sleeper(Nanos spin, Fd daemon_socket);

  void add(Locked lock, const ChannelLink& link);
  void remove(Locked lock, const ChannelLink& link);
  // It keeps the links of one wait for the next, until it is told that one has gone.
  void forget_links(Locked lock);

  // Before a wait: what it is for (shared::kForMessage, kForRoom), on which links, and which words tell of it.
  void begin(Locked lock, std::uint32_t reasons, const std::vector<std::shared_ptr<ChannelLink>>& links);
  void watch(Locked /*lock*/, const std::atomic<std::uint64_t>& word, std::uint64_t seen) {
    watched_.push_back({&word, seen});
  }
  void watch_for_message(Locked /*lock*/, const Borrower& borrower, const shared::Entry& entry, std::uint64_t seen) {
    watched_.push_back({&entry.position, seen, &borrower, &entry});
  }
  // Returns whether something may have changed. It may also return early, and for a task throw.
  bool wait(Nanos deadline);
  // After a wait.
  void end(Locked lock);
  [[nodiscard]] bool daemon_is_there() const;
  // Whether the program has closed its descriptors.
  [[nodiscard]] bool was_taken_away() const { return daemon_socket_.was_taken_away() || epoll_.was_taken_away(); }

  // Ends the wait that another thread is in.
  [[gnu::noinline]] void interrupt(Locked lock);

  // For an event loop.
  int descriptor(Locked lock);
  [[nodiscard]] bool has_descriptor(Locked /*lock*/) const { return static_cast<bool>(outer_); }
  void raise_descriptor(Locked lock) const;
  // Returns whether it took anything from the sockets.
  bool clear_descriptor(Locked lock);
  // Has the link's peer make the descriptor readable. Look at the link once more afterwards.
  static void arm_descriptor(const ChannelLink& link, std::uint32_t reasons);

 private:
  struct Watched {
    const std::atomic<std::uint64_t>* word;
    std::uint64_t seen;
    // Null unless it is the position of a message.
    const Borrower* borrower = nullptr;
    const shared::Entry* entry = nullptr;
  };

  [[nodiscard]] bool changed() const;
  [[nodiscard]] bool uses_futex() const { return links_.size() == 1 && scheduler_ == nullptr; }
  void add(const KeptFd& socket);
  bool poll(Nanos deadline);
  [[gnu::noinline]] bool sleep(Nanos deadline);
  void sleep_on_futex(Nanos duration);
  void sleep_in_epoll(Nanos duration);
  void find_ready(int milliseconds, std::vector<int>& ready) const;
  [[gnu::noinline]] bool drain(Locked lock, std::vector<int>& ready);

  const Nanos spin_;
  Spinner spinner_;
  KeptFd daemon_socket_;
  KeptFd epoll_;
  KeptFd interruption_;
  // The event loop's descriptor is an epoll of epoll_ and of this flag, which the sleeper's own draining leaves alone.
  KeptFd outer_;
  KeptFd flag_;
  std::map<int, const KeptFd*> sockets_;
  std::vector<int> ready_;

  std::atomic<std::uint64_t> interruptions_ = 0;
  std::uint32_t reasons_ = 0;
  Scheduler* scheduler_ = nullptr;
  std::vector<std::shared_ptr<ChannelLink>> links_;
  std::vector<Watched> watched_;
  bool is_waiting_ = false;
  bool must_forget_links_ = false;
};

}  // namespace tensord::detail
