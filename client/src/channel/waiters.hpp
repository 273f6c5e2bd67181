#pragma once

#include <list>

#include "channel/sleeper.hpp"
#include "threads/wakeup.hpp"

namespace tensord::detail {

// The threads and tasks that wait at one end of a channel. One of them, the leader, is in the sleeper and watches for
// the reasons of all. The others follow: they sleep until the leader wakes, and then each looks for itself.
class Waiters {
 public:
  Waiters(Nanos spin, Fd daemon_socket) : sleeper_(spin, std::move(daemon_socket)) {}

  [[nodiscard]] Sleeper& sleeper() { return sleeper_; }

  // Adds a waiter's reasons (shared::kForMessage, kForRoom). If it must lead, this returns the reasons of all, and it
  // tells the sleeper what to watch and calls lead(). Otherwise this returns 0, and it calls follow().
  [[nodiscard]] std::uint32_t join(Locked lock, std::uint32_t reasons);
  // Returns whether something may have changed. It does not sleep if that is known already.
  bool lead(Lock& lock, Nanos deadline, bool has_changed);
  // It may return early, and throws if the call is interrupted.
  [[gnu::noinline]] void follow(Lock& lock, Nanos deadline);

  void wake_followers(Locked lock);
  // After a thread has changed what others, or an event loop, may be waiting for.
  [[gnu::noinline]] void wake_all(Locked lock);
  [[gnu::noinline]] void clear_descriptor(Locked lock);

 private:
  Sleeper sleeper_;
  std::list<Wakeup> followers_;
  std::uint32_t wanted_ = 0;    // The reasons of all who have waited since nobody did.
  std::uint32_t watching_ = 0;  // The reasons of the leader, if there is one.
};

}  // namespace tensord::detail
