#pragma once

#include "buffers/mappings.hpp"
#include "buffers/storage.hpp"
#include "shared/ledger.hpp"
#include "threads/session_lock.hpp"

namespace tensord::detail {

class Borrower;
class Session;
struct Response;

// One hold on a pool's buffer, or one loan of it from a channel.
class PoolStorage final : public Storage {
 public:
  struct Borrowed {
    Borrower* borrower = nullptr;
    std::uint32_t index = 0;
  };
  // Its part in channels.
  struct Loans {
    Borrowed borrowed;
    std::uint32_t out = 0;
    std::uint32_t kept = 0;  // By senders, which may have to give it to another member of a group.

    bool unused = false;  // The session has heard that its last handle is gone.
    bool cached = false;  // In the ledger, while it waits for its loans.
  };
  // What a forked child needs of this process.
  enum class ChildNeeds : std::uint8_t {
    nothing,
    loan,    // Until the daemon has handled the Fork.
    buffer,  // For good, because the child could not be given a hold.
  };

  PoolStorage(std::shared_ptr<Session> session, const wire::Grant& grant, std::shared_ptr<const MappedSegment> segment);
  // Out of line, like the others that the flattened hot paths can reach and seldom do.
  [[gnu::noinline]] ~PoolStorage() override = default;

  [[nodiscard]] Session& session() const { return *session_; }
  // 0 for a borrowed buffer, until something needs a hold on it.
  [[nodiscard]] shared::HoldId hold() const { return hold_.load(std::memory_order_acquire); }
  [[nodiscard]] bool has_hold() const { return hold() != 0; }
  shared::HoldId require_hold();
  // A response whose first descriptor and attachment are the segment's.
  [[nodiscard]] Response reopen() const;
  [[nodiscard]] std::uint64_t buffer() const { return grant_.buffer; }
  [[nodiscard]] std::uint32_t pool() const { return grant_.pool; }
  [[nodiscard]] std::uint64_t size() const { return grant_.size; }
  [[nodiscard]] std::uint32_t cell_index() const { return grant_.cell; }
  [[nodiscard]] std::uint64_t segment_id() const { return grant_.segment; }
  [[nodiscard]] std::uint64_t offset_in_segment() const { return grant_.offset; }
  [[nodiscard]] const MappedSegment& segment() const { return *segment_; }
  [[nodiscard]] const std::string& shm_name() const { return segment_->shm_name; }

  // Only a buffer that never left this process, other than on loan, is reused without the daemon: nothing else can have
  // touched its cell.
  [[nodiscard]] bool cacheable() const { return !left_process_.load(std::memory_order_relaxed); }
  [[nodiscard]] bool left_process() const { return !cacheable(); }
  // False only if the daemon need not be asked.
  [[nodiscard]] bool may_be_held_elsewhere() const;
  [[nodiscard]] bool may_have_device_work() const { return device_mapping_ != nullptr || has_streams(); }
  // Comes before the buffer is published or lent.
  void wait_for_device() {
    if (may_have_device_work()) wait_for_fence();
  }
  [[nodiscard]] ChildNeeds child_needs() const { return child_needs_.load(std::memory_order_relaxed); }
  // After a request that freezes it. Without a reply, it must not be written, and yet others may be able to.
  void freeze(bool confirmed);
  void reclaim(Nanos timeout);
  std::uint64_t ref_count();

  void mark_left_process() { left_process_.store(true, std::memory_order_relaxed); }

  // For the session's parts.
  void begin_use(Locked lock, std::uint64_t length) {
    length_ = length;
    loans(lock) = {};
    handles_.store(1, std::memory_order_relaxed);
    access_.store(Access::write, std::memory_order_relaxed);
    frozen_alone_.store(false, std::memory_order_relaxed);
    if (shared::ControlCell* cell = cell_.load(std::memory_order_relaxed)) cell->reset();
  }
  void begin_borrowing(Locked lock, Borrowed loan, std::uint64_t length) {
    length_ = length;
    loans(lock) = {loan};
    handles_.store(1, std::memory_order_relaxed);
    mark_left_process();
  }
  // Only the ledger tells the daemon of this.
  void freeze_alone(Locked /*lock*/) {
    access_.store(Access::frozen, std::memory_order_release);
    frozen_alone_.store(true, std::memory_order_relaxed);
  }
  void set_hold(Locked /*lock*/, shared::HoldId hold) { hold_.store(hold, std::memory_order_release); }
  void set_child_needs(Locked /*lock*/, ChildNeeds needs) { child_needs_.store(needs, std::memory_order_relaxed); }
  void mark_unused(Locked /*lock*/) { handles_.store(0, std::memory_order_relaxed); }
  void forget_control(Locked /*lock*/) { cell_ = nullptr; }
  void unmap(Locked /*lock*/) { segment_.reset(); }

  Guarded<Loans, Locked> loans;

 private:
  void last_handle_gone() noexcept override;
  [[gnu::noinline]] void release_after_device() noexcept;
  Control find_control() override;
  [[gnu::noinline]] void wait_for_fence();
  void obtain_hold();
  bool is_on_loan();
  // Returns the time that is left.
  Nanos await_members(Nanos timeout);
  bool try_reclaim_alone(Nanos timeout);

  std::shared_ptr<Session> session_;
  std::shared_ptr<const MappedSegment> segment_;
  const wire::Grant grant_;
  std::atomic<shared::HoldId> hold_;
  std::atomic<bool> frozen_alone_ = false;
  std::atomic<bool> left_process_ = false;
  std::atomic<ChildNeeds> child_needs_ = ChildNeeds::nothing;
};

bool same_buffer(Storage& one, Storage& other);

// For one that is known to be in a pool.
inline PoolStorage& pool_storage_in(Storage& storage) { return static_cast<PoolStorage&>(storage); }

inline PoolStorage* as_pool_storage(Storage& storage) {
  return storage.in_pool() ? static_cast<PoolStorage*>(&storage) : nullptr;
}

}  // namespace tensord::detail
