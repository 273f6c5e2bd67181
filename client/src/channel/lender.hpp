#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "buffers/pool_storage.hpp"
#include "channel/dense_message.hpp"
#include "channel/outgoing_message.hpp"
#include "shared/ledger.hpp"
#include "shared/link.hpp"
#include "threads/session_lock.hpp"

namespace tensord::detail {

class ChannelLink;
class Sleeper;

// The side of a lane that writes messages, with its own record of what is on loan.
class Lender {
 public:
  using Parts = std::span<const StorageRef>;

  Lender(ChannelLink& link, shared::Lane lane, std::uint32_t max_held);

  // What the daemon says of the borrower.
  void set_rights(Locked lock, const wire::LinkRecord& record);
  [[nodiscard]] bool may_read(Locked /*lock*/, const Lendable& message) const {
    return (message.pools() & ~readable_) == 0;
  }
  [[nodiscard]] bool may_read(Locked /*lock*/, const PoolStorage& storage) const {
    return (readable_ >> storage.pool() & 1) != 0;
  }
  [[nodiscard]] bool may_block(Locked /*lock*/, const Lendable& message) const {
    return !lane_.latest && (message.pools() & ~blocking_) == 0;
  }

  [[nodiscard]] bool ring_has_room(Locked /*lock*/) { return position_ - taken_ < lane_.depth || ring_has_room_now(); }
  [[nodiscard]] bool has_room(Locked lock, Parts parts) {
    return ring_has_room(lock) && (can_lend(parts) || can_lend_now(lock, parts));
  }
  // For a further part of an answer, after `parts` others. Also true once the request is cancelled.
  [[nodiscard]] bool has_room_for_part(Locked lock, const Lendable& message, const shared::RequestWord& word,
                                       std::uint64_t parts, std::uint64_t most_unread);
  // In a `latest` lane, drops queued messages until there is room, if that can make any.
  [[nodiscard]] bool make_room(Locked lock, Parts parts) {
    return lane_.latest ? drop_for_room(lock, parts) : has_room(lock, parts);
  }
  // These need room. The borrower has yet to be woken.
  void lend(Locked lock, const Lendable& message, std::uint64_t tag = 0);
  void lend(Locked lock, const DenseMessage& message);
  void publish(Locked lock, const Envelope& envelope);
  // Of the last message that it has published, and of the last that the borrower has taken.
  [[nodiscard]] std::uint64_t position(Locked /*lock*/) const { return position_; }
  [[nodiscard]] std::uint64_t passed(Locked /*lock*/) {
    look_at_passed();
    return passed_;
  }
  void count_held_back(Locked /*lock*/, std::uint64_t messages) const { lane_.header->held_back.store(messages); }
  // The borrower misses a message.
  void count_drop(Locked /*lock*/) { lane_.header->dropped.store(++dropped_, std::memory_order_relaxed); }
  void count_offer(Locked /*lock*/, std::uint64_t sent) const {
    lane_.header->offered.store(sent, std::memory_order_relaxed);
  }

  // Takes back what has been returned.
  void sweep(Locked lock) {
    if (out_ > 0) sweep_oldest(lock, out_);
  }
  // Looking at the newest loan would take its cache line from a borrower who is just about to return it.
  void sweep_after_lending(Locked lock) {
    if (out_ > 1) sweep_oldest(lock, out_ - 1);
  }
  // The same for all, once the daemon has taken over what is still in use.
  void forget_all(Locked lock);
  [[nodiscard]] bool idle(Locked /*lock*/) const { return out_ == 0; }
  // Has the sleeper look out for any change since room was last found lacking.
  void watch_for_room(Locked lock, Sleeper& sleeper);

  // The sequences of requests that were dropped from the queue. The sender empties it.
  Guarded<std::vector<std::uint64_t>, Locked> dropped_requests;

 private:
  // What it knows of one loan of the lane's table.
  struct Record {
    shared::Loan& loan;
    const std::uint32_t index;
    bool request = false;
    bool relayed = false;
    std::uint64_t position = 0;
    std::uint64_t sequence = 0;
    std::size_t count = 0;
    std::array<PoolStorage*, shared::kMaxLoanParts> storages{};

    [[nodiscard]] std::span<PoolStorage* const> parts() const { return {storages.data(), count}; }
  };

  // Returns the borrower's word.
  std::uint64_t look_at_passed();
  [[gnu::noinline]] bool ring_has_room_now();
  [[nodiscard]] bool can_lend(Parts parts) const {
    return out_ < lane_.loans.size() && out_ - relayed_ < max_held_ &&
           (allowances_.empty() || within_allowances(parts));
  }
  [[gnu::noinline]] bool can_lend_now(Locked lock, Parts parts);
  [[nodiscard, gnu::noinline]] bool within_allowances(Parts parts) const;
  [[gnu::noinline]] bool drop_for_room(Locked lock, Parts parts);
  void drop_oldest(Locked lock);
  [[gnu::noinline, gnu::cold]] void add_record();
  // For the next position. Returns its index.
  std::uint32_t record_loan(Locked lock, Parts parts, std::uint64_t sequence, bool request);
  template <class Write>
  void publish_next(const Write& write);
  void sweep_oldest(Locked lock, std::size_t count);
  void take_back(Locked lock, Record& record);

  ChannelLink& link_;
  const shared::Lane lane_;
  const std::size_t max_held_;
  std::uint64_t readable_ = 0;
  std::uint64_t blocking_ = 0;
  std::vector<std::uint64_t> allowances_;
  std::array<std::uint64_t, shared::kMaxPools> bytes_out_{};

  std::uint64_t position_ = 0;  // The last one published.
  std::uint64_t passed_ = 0;    // Nothing up to this one is still queued.
  // The same, only for the ring's room. A returned loan tells it too, which spares `passed` a trip between the cores.
  std::uint64_t taken_ = 0;
  std::uint64_t dropped_ = 0;
  // The borrower's words when the ring, and the loans, were last looked at for want of room.
  std::optional<std::uint64_t> passed_seen_;
  std::optional<std::uint64_t> let_go_seen_;
  // The first `out_` are those that are out, by position, and the others are free.
  std::vector<std::unique_ptr<Record>> records_;
  std::size_t out_ = 0;
  std::size_t relayed_ = 0;
};

}  // namespace tensord::detail
