#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "channel/outgoing_message.hpp"
#include "shared/ledger.hpp"
#include "shared/link.hpp"
#include "threads/session_lock.hpp"

namespace tensord::detail {

class ChannelLink;
class PoolStorage;
class Sleeper;

// The side of a lane that writes messages, with its own record of what is on loan.
class Lender {
 public:
  Lender(ChannelLink& link, shared::Lane lane, std::uint32_t max_held);

  // What the daemon says of the borrower.
  void set_rights(Locked lock, const wire::LinkRecord& record);
  [[nodiscard]] bool may_read(Locked /*lock*/, const Lendable& message) const {
    return (message.pools() & ~readable_) == 0;
  }
  [[nodiscard]] bool may_block(Locked /*lock*/, const Lendable& message) const {
    return !lane_.latest && (message.pools() & ~blocking_) == 0;
  }

  [[nodiscard]] bool ring_has_room(Locked lock);
  [[nodiscard]] bool has_room(Locked lock, const Lendable& message) {
    return ring_has_room(lock) && (can_lend(message) || can_lend_now(lock, message));
  }
  // For a further part of an answer, after `parts` others. Also true once the request is cancelled.
  [[nodiscard]] bool has_room_for_part(Locked lock, const Lendable& message, const shared::RequestWord& word,
                                       std::uint64_t parts, std::uint64_t most_unread);
  // In a `latest` lane, drops queued messages until there is room, if that can make any.
  [[nodiscard]] bool make_room(Locked lock, const Lendable& message);
  // Both need room. The borrower has yet to be woken.
  void lend(Locked lock, const Lendable& message, std::uint64_t tag = 0);
  void publish(Locked lock, const Envelope& envelope, std::uint32_t loan, std::uint64_t tag = 0);
  // Of the last message that it has published, and of the last that the borrower has taken.
  [[nodiscard]] std::uint64_t position(Locked /*lock*/) const { return position_; }
  [[nodiscard]] std::uint64_t passed(Locked /*lock*/) {
    return passed_ = std::clamp(lane_.header->passed.load(), passed_, position_);
  }
  void count_held_back(Locked /*lock*/, std::uint64_t messages) const { lane_.header->held_back.store(messages); }
  // The borrower misses a message.
  void count_drop(Locked /*lock*/) { lane_.header->dropped.store(++dropped_, std::memory_order_relaxed); }
  void count_offer(Locked /*lock*/, std::uint64_t sent) const {
    lane_.header->offered.store(sent, std::memory_order_relaxed);
  }

  // Takes back what has been returned.
  void sweep(Locked lock) { sweep_up_to(lock, position_); }
  // Looking at the newest loan would take its cache line from a borrower who is just about to return it.
  void sweep_after_lending(Locked lock) { sweep_up_to(lock, position_ - 1); }
  // The same for all, once the daemon has taken over what is still in use.
  void forget_all(Locked lock);
  [[nodiscard]] bool idle(Locked /*lock*/) const { return out_.empty(); }
  // Has the sleeper look out for any change since room was last found lacking.
  void watch_for_room(Locked lock, Sleeper& sleeper);

  // The sequences of requests that were dropped from the queue. The sender empties it.
  Guarded<std::vector<std::uint64_t>, Locked> dropped_requests;

 private:
  struct Out {
    std::uint64_t position = 0;
    std::uint64_t sequence = 0;
    std::uint32_t loan = 0;
    bool request = false;
    bool relayed = false;
  };

  [[nodiscard]] bool can_lend(const Lendable& message) const {
    return out_.size() < lane_.loans.size() && (max_held_ == 0 || out_.size() - relayed_ < max_held_) &&
           (allowances_.empty() || within_allowances(message));
  }
  [[gnu::noinline]] bool can_lend_now(Locked lock, const Lendable& message);
  [[nodiscard, gnu::noinline]] bool within_allowances(const Lendable& message) const;
  void drop_oldest(Locked lock);
  void sweep_up_to(Locked lock, std::uint64_t position);
  void take_back(Locked lock, const Out& out);

  ChannelLink& link_;
  const shared::Lane lane_;
  const std::uint32_t max_held_;
  std::uint64_t readable_ = 0;
  std::uint64_t blocking_ = 0;
  std::vector<std::uint64_t> allowances_;
  std::array<std::uint64_t, shared::kMaxPools> bytes_out_{};

  std::uint64_t position_ = 0;  // The last one published.
  std::uint64_t passed_ = 0;    // Nothing up to this one is still queued.
  std::uint64_t dropped_ = 0;
  // The borrower's words when the ring, and the loans, were last looked at for want of room.
  std::optional<std::uint64_t> passed_seen_;
  std::optional<std::uint64_t> let_go_seen_;
  std::vector<Out> out_;  // By position.
  std::size_t relayed_ = 0;
  std::vector<std::vector<PoolStorage*>> parts_;  // By loan.
  std::vector<std::uint32_t> free_loans_;
};

}  // namespace tensord::detail
