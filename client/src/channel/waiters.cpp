#include "channel/waiters.hpp"

#include <algorithm>

#include "base/at_exit.hpp"
#include "base/interrupt.hpp"

namespace tensord::detail {

std::uint32_t Waiters::join(Locked lock, std::uint32_t reasons) {
  assert(reasons != 0);
  wanted_ = (watching_ != 0 || !followers_.empty() ? wanted_ : 0) | reasons;
  if (watching_ == 0) return wanted_;
  if (watching_ != wanted_) sleeper_.interrupt(lock);
  return 0;
}

bool Waiters::lead(Lock& lock, Nanos deadline, bool has_changed) {
  assert(watching_ == 0);
  watching_ = wanted_;
  const AtExit hand_over([&] {
    watching_ = 0;
    sleeper_.end(lock);
    wake_followers(lock);
  });
  const Unlocked unlocked(lock);
  return has_changed || sleeper_.wait(deadline);
}

void Waiters::follow(Lock& lock, Nanos deadline) {
  // The leader may be a task whose thread is busy.
  constexpr Nanos kLongestFollowing = 250 * kMillisecond;
  {
    const auto own = followers_.emplace(followers_.end());
    const AtExit awake([&] { followers_.erase(own); });
    own->sleep(lock, std::min(deadline, monotonic_now() + kLongestFollowing));
  }
  const Unlocked unlocked(lock);
  check_interrupt();
}

void Waiters::wake_followers(Locked /*lock*/) {
  for (Wakeup& follower : followers_) follower.wake();
}

void Waiters::wake_all(Locked lock) {
  if (watching_ != 0) sleeper_.interrupt(lock);
  wake_followers(lock);
  if (sleeper_.has_descriptor(lock)) sleeper_.raise_descriptor(lock);
}

void Waiters::clear_descriptor(Locked lock) {
  // It may have taken the leader's wake-up.
  if (sleeper_.clear_descriptor(lock) && watching_ != 0) sleeper_.interrupt(lock);
}

}  // namespace tensord::detail
