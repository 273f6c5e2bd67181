#pragma once

#include <cstdint>
#include <memory>
#include <unordered_map>
#include <vector>

#include "channel/envelope.hpp"
#include "shared/link.hpp"
#include "threads/session_lock.hpp"

namespace tensord::detail {

class ChannelLink;
class PoolStorage;
struct MappedSegment;

// A message that has left its ring. Its loan is the borrower's until it is opened or discarded.
struct Taken {
  ChannelLink* link = nullptr;
  Envelope envelope;
};

// The side of a lane that reads messages, with its own record of what it has on loan.
class Borrower {
 public:
  enum class Arrival { nothing, message, garbage };

  Borrower(ChannelLink& link, shared::Lane lane, shared::LaneId id);
  Borrower(const Borrower&) = delete;
  Borrower& operator=(const Borrower&) = delete;
  ~Borrower();

  // Where the next message comes, and the position that the entry then has at least.
  [[nodiscard]] const shared::Entry& next_entry(Locked /*lock*/) const { return lane_.entry(next_); }
  [[nodiscard]] std::uint64_t next_position(Locked /*lock*/) const { return next_; }
  [[nodiscard]] bool has_queued(Locked /*lock*/) const { return lane_.published(next_); }
  // For a message that has just come, and is about to be taken. It needs no lock.
  void prefetch_loans_of(const shared::Entry& entry) const;
  // Takes and opens the next message, if that is a DenseMessage in a buffer which has come before. Otherwise, and if
  // anything is wrong with it, this leaves it for take(), and the tensor without a storage.
  bool take_known(Locked lock, TensorState& tensor, std::uint64_t& sequence);
  Arrival take(Locked lock, Envelope& envelope);
  // Makes the storages of a message that was taken, whose loan then ends with them. It makes none if it throws,
  // or if the message names what is not on loan, in which case it returns false.
  [[nodiscard]] bool open(Lock& lock, const Envelope& envelope, std::span<StorageRef> parts);
  // The same for an indirect bundle, whose value has holds and no need of the loan.
  [[nodiscard, gnu::noinline]] bool open_indirect(Lock& lock, const Envelope& envelope, Value& value);
  void discard(Locked lock, const Envelope& envelope) noexcept;
  // Parts of answers that are taken and wait to be opened have loans of their own.
  void count_unread_parts(Locked /*lock*/, int change) { unread_parts_ += change; }
  // Tells the lender that it may have more room. `was` is the word of a loan that has changed, if one has.
  void announce(Locked lock, shared::LoanWord was) noexcept;

  // For the session, about a borrowed storage without handles: when it is still lent on, and when it is done with.
  void relay(Locked lock, const PoolStorage& storage) noexcept;
  [[nodiscard]] std::unique_ptr<PoolStorage> finish(Locked lock, PoolStorage* storage) noexcept;

  [[nodiscard]] shared::LaneId id() const { return id_; }
  [[nodiscard]] std::uint64_t dropped() const { return lane_.header->dropped.load(std::memory_order_relaxed); }
  [[nodiscard]] bool idle(Locked /*lock*/) const { return kept_ == 0; }
  // Whether a loan here waits only for one further on.
  [[nodiscard]] bool has_relayed(Locked /*lock*/) const { return relayed_ != 0; }
  // The storages that have a loan here and no hold.
  [[nodiscard]] std::vector<PoolStorage*> without_holds(Locked lock) const;
  // As many as the daemon's limit on one request makes necessary.
  [[nodiscard]] std::vector<wire::Borrow> requests_for_holds(std::span<PoolStorage* const> storages) const;
  // Gives holds to those of these buffers that are still here.
  void adopt_holds(Locked lock, std::span<const wire::Grant> grants) noexcept;
  // Ends the loans of the messages that are kept. Their storages get holds instead.
  [[gnu::noinline]] void trade_loans_for_holds(Lock& lock);
  // Once nothing more is taken: returns every loan that it does not keep, whatever garbage has made of its word.
  [[gnu::noinline]] void return_strays(Locked lock, bool damaged) noexcept;
  // Forgets what it knows of a segment's buffers or, for 0, of all.
  void forget_buffers(Locked lock, std::uint64_t segment) noexcept;
  // A child has holds instead, and must not touch the parent's link.
  void abandon_in_child(Locked lock) noexcept;

 private:
  // With a size that is a power of two, checking an index needs no division.
  struct alignas(64) Kept {
    std::uint64_t position = 0;  // 0 while the loan is not here.
    bool relayed = false;
    std::vector<PoolStorage*> parts;
  };
  // A buffer that has come before, with storages that its next messages can use.
  struct Known {
    wire::Grant grant;
    std::shared_ptr<const MappedSegment> segment;
    std::vector<std::unique_ptr<PoolStorage>> spare;

    PoolStorage* take_spare();
  };

  Arrival accept(Locked lock, const Envelope& envelope);
  void prefetch_loans(std::uint32_t loan) const;
  void keep(std::uint32_t loan);
  void pass(Locked lock);
  void borrow(Locked lock, PoolStorage& storage, std::uint32_t loan, std::uint64_t length);
  Known* find_known(std::uint64_t buffer);
  [[gnu::noinline]] Known* look_up(std::uint64_t buffer);
  [[gnu::noinline]] bool inspect(Lock& lock, std::uint64_t buffer);
  [[gnu::noinline]] void relay_if_unused(Locked lock, std::uint32_t loan) noexcept;
  [[gnu::noinline]] void finish_one_of_several(Locked lock, PoolStorage* storage) noexcept;
  void give_back(Locked lock, std::uint32_t loan) noexcept;
  [[gnu::noinline, gnu::cold]] void return_if_garbled(std::uint32_t loan) const noexcept;

  ChannelLink& link_;
  const shared::Lane lane_;
  const shared::LaneId id_;
  std::uint64_t next_ = 1;
  std::uint64_t received_ = 0;
  std::uint64_t let_go_ = 0;
  std::vector<Kept> loans_;
  std::size_t kept_ = 0;
  // Among those.
  std::size_t unread_parts_ = 0;
  std::size_t relayed_ = 0;
  std::unordered_map<std::uint64_t, Known> known_;
  std::array<Known*, 64> recent_{};
};

}  // namespace tensord::detail
