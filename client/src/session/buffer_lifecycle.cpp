#include "session/buffer_lifecycle.hpp"

#include <algorithm>

#include "channel/borrower.hpp"
#include "connection/connection.hpp"

namespace tensord::detail {

std::shared_ptr<const MappedSegment> BufferLifecycle::map(Locked lock, const wire::Grant& grant, Response& response) {
  require_not_ended(lock);
  Mappings& mappings = mappings_(lock);
  if (!response.descriptors.empty()) mappings.limit_unused();
  std::vector<Fd> descriptors = std::move(response.descriptors);
  std::shared_ptr<const MappedSegment> window;
  for (std::size_t index = 0; index < std::min(descriptors.size(), response.reply.attachments.size()); ++index) {
    const wire::Attachment& attachment = response.reply.attachments[index];
    if (index < response.mapped.size() && response.mapped[index]) {
      mappings.add(attachment, std::move(response.mapped[index]));
    } else if (!attachment.sparse || !must_map_sparingly()) {
      mappings.add(attachment, std::move(descriptors[index]), pools_.list().at(attachment.pool));
    } else if (attachment.segment == grant.segment && attachment.writable == grant.writable) {
      window = mappings.add_window(attachment, std::move(descriptors[index]), pools_.list().at(attachment.pool), grant);
    }
  }
  return mappings.map_cell(grant.pool, grant.cell) ? mappings.find(grant) : nullptr;
}

PoolStorage* BufferLifecycle::take(Locked lock, std::shared_ptr<Session> owner, const wire::Grant& grant,
                                   Response& response) {
  auto segment = map(lock, grant, response);
  if (!segment) return nullptr;
  PoolStorage* storage = add_storage(lock, std::move(owner), grant, std::move(segment));
  ++in_use_;
  return storage;
}

PoolStorage* BufferLifecycle::reuse(Locked lock, std::uint32_t pool, std::uint64_t length) {
  PoolStorage* storage = cache_.reuse(lock, pool, length);
  if (storage != nullptr) ++in_use_;
  return storage;
}

void BufferLifecycle::begin_borrowing(Locked lock, PoolStorage& storage, PoolStorage::Borrowed loan,
                                      std::uint64_t length) noexcept {
  assert(!ended_);
  ++in_use_;
  storage.begin_borrowing(lock, loan, length);
}

void BufferLifecycle::add_spares(Locked lock, const std::shared_ptr<Session>& owner,
                                 std::span<const wire::Grant> spares) {
  for (const wire::Grant& spare : spares) {
    auto segment = mappings_(lock).find(spare);
    if (closed_ || cache_.full(lock) || !segment || !mappings_(lock).map_cell(spare.pool, spare.cell)) {
      holds_.give_back(lock, spare.hold);
      continue;
    }
    // If it has been revoked already, its slot may be another hold's.
    if (!holds_.is_cached(spare.hold)) continue;
    PoolStorage* storage = add_storage(lock, owner, spare, std::move(segment));
    storage->mark_unused(lock);
    cache_.put(lock, storage);
  }
}

PoolStorage* BufferLifecycle::add_storage(Locked lock, std::shared_ptr<Session> owner, const wire::Grant& grant,
                                          std::shared_ptr<const MappedSegment> segment) {
  auto storage = std::make_unique<PoolStorage>(std::move(owner), grant, std::move(segment));
  holds_.remember(lock, *storage);
  return storage.release();
}

std::unique_ptr<PoolStorage> BufferLifecycle::release(Locked lock, PoolStorage* storage) noexcept {
  assert(in_use_ > 0 && storage->handles() == 0 && !storage->loans(lock).unused);
  --in_use_;
  storage->loans(lock).unused = true;
  std::unique_ptr<PoolStorage> garbage;
  if (storage->loans(lock).out > 0) {
    set_aside(lock, *storage);
  } else {
    garbage = dispose(lock, storage);
  }
  if (closed_) end_if_unused(lock);
  return garbage;
}

void BufferLifecycle::end_loan(Locked lock, PoolStorage* storage) noexcept {
  PoolStorage::Loans& loans = storage->loans(lock);
  assert(loans.out > 0);
  if (--loans.out != 0 || !loans.unused) return;
  if (loans.cached && is_still_cached(lock, *storage)) return cache_.put(lock, storage);
  dispose_after_loans(lock, storage);
}

void BufferLifecycle::dispose_after_loans(Locked lock, PoolStorage* storage) noexcept {
  std::ignore = dispose(lock, storage);
}

// Its hold is cached or given up at once, so that the daemon can do without this process when the loans come back.
void BufferLifecycle::set_aside(Locked lock, PoolStorage& storage) noexcept {
  PoolStorage::Loans& loans = storage.loans(lock);
  loans.cached = try_mark_cached(lock, storage);
  if (loans.cached) return;
  holds_.give_back_if_unused(lock, storage);
  if (Borrower* borrower = loans.borrowed.borrower) borrower->relay(lock, storage);
}

// Takes a storage that has neither a handle nor a loan out, and returns it if nothing has a use for it. A hold that was
// cached while its loans were out cannot be marked again.
std::unique_ptr<PoolStorage> BufferLifecycle::dispose(Locked lock, PoolStorage* storage) noexcept {
  if (try_mark_cached(lock, *storage)) {
    cache_.put(lock, storage);
    return nullptr;
  }
  holds_.give_back_if_unused(lock, *storage);
  if (closed_) mappings_(lock).forget(storage->segment_id());
  Borrower* borrower = storage->loans(lock).borrowed.borrower;
  return borrower != nullptr ? borrower->finish(lock, storage) : std::unique_ptr<PoolStorage>(storage);
}

Garbage BufferLifecycle::close(Locked lock) noexcept {
  closed_ = true;
  Garbage cached = cache_.remove_all(lock);
  for (const auto& storage : cached) {
    holds_.give_back(lock, storage->hold());
    storage->unmap(lock);
  }
  mappings_(lock).forget_unused();
  connection_->signal_release();
  end_if_unused(lock);
  return cached;
}

void BufferLifecycle::end_if_unused(Locked lock) noexcept {
  assert(closed_);
  if (in_use_ > 0) return;
  ended_ = true;
  connection_->hang_up();
  mappings_(lock) = {};
}

void BufferLifecycle::require_not_ended(Locked /*lock*/) const {
  if (ended_) fail(Code::closed, "the client was closed");
}

void BufferLifecycle::restart_in_child(Locked lock, std::size_t pending, bool known_to_daemon) noexcept {
  assert(pending <= in_use_);
  in_use_ -= pending;
  if (!known_to_daemon) closed_ = true;
  std::ignore = cache_.remove_all(lock);
}

}  // namespace tensord::detail
