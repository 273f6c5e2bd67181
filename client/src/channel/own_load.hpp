#pragma once

#include <utility>

#include "shared/member_load.hpp"
#include "threads/session_lock.hpp"

namespace tensord::detail {

// Tells a member's senders how much of their work it has done. A request is done with its last reply. A plain message
// is done when the member comes back for more, since it may keep the value for any other reason.
class OwnLoad {
 public:
  // Null for a receiver outside a group, which tells nobody.
  explicit OwnLoad(shared::MemberLoad* load) : load_(load) {}

  void count_taken(Locked /*lock*/, bool is_request) { ++(is_request ? requests_ : plain_); }
  void count_answered(Locked /*lock*/) {
    --requests_;
    publish(done_ + 1);
  }
  void come_back(Locked /*lock*/) {
    if (load_ != nullptr && plain_ != 0) publish(done_ + std::exchange(plain_, 0));
  }
  // For when nothing is queued. Reading the senders' count slows their next message, so it is seldom done unless the
  // links have changed.
  void correct(Locked /*lock*/, std::uint64_t listings) {
    constexpr unsigned kEvery = 64;
    if (load_ == nullptr || (std::exchange(listings_, listings) == listings && ++idle_ % kEvery != 0)) return;
    publish(load_->given.load(std::memory_order_relaxed) - requests_ - plain_);
  }

 private:
  void publish(std::uint64_t done) {
    done_ = done;
    if (load_ != nullptr) load_->done.store(done, std::memory_order_relaxed);
  }

  shared::MemberLoad* const load_;
  std::uint64_t done_ = 0;
  // In hand.
  std::uint64_t requests_ = 0;
  std::uint64_t plain_ = 0;
  std::uint64_t listings_ = 0;
  unsigned idle_ = 0;
};

}  // namespace tensord::detail
