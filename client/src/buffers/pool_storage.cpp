#include "buffers/pool_storage.hpp"

#include "base/scheduler.hpp"
#include "channel/borrower.hpp"
#include "devices/streams.hpp"
#include "session/session.hpp"

namespace tensord::detail {

PoolStorage::PoolStorage(std::shared_ptr<Session> session, const wire::Grant& grant,
                         std::shared_ptr<const MappedSegment> segment)
    : Storage(segment->at(grant.offset), grant.length, static_cast<Memory>(session->pools().at(grant.pool).memory),
              grant.writable ? Access::write
              : grant.frozen ? Access::frozen
                             : Access::read),
      session_(std::move(session)),
      segment_(std::move(segment)),
      grant_(grant),
      hold_(grant.hold) {
  if (segment_->mapping->shared_with_device()) device_mapping_ = segment_->mapping.get();
  device_ = segment_->device;
}

shared::HoldId PoolStorage::require_hold() {
  if (device_ != nullptr) require_usable_driver(*this);
  if (!has_hold()) obtain_hold();
  return hold();
}

void PoolStorage::obtain_hold() {
  Lock lock = session_->lock();
  if (has_hold()) return;
  const Borrower* borrower = loans(lock).borrowed.borrower;
  const std::uint64_t lane = borrower != nullptr ? borrower->id() : 0;
  lock.unlock();
  const auto grants = session_->ask<wire::Grants>(wire::Borrow{lane, {buffer()}});
  lock.lock();
  // Another thread may have been first.
  if (const shared::HoldId granted = grants.grants.at(0).hold; granted != 0)
    session_->holds().adopt(lock, has_hold() ? nullptr : this, granted);
  if (!has_hold()) fail(Code::not_found, "the daemon knows of no loan of this tensor: its link was damaged");
}

Response PoolStorage::reopen() const {
  Lock lock = session_->lock();
  const Borrower* borrower = has_hold() ? nullptr : loans(lock).borrowed.borrower;
  wire::Call request = wire::Open{hold()};
  if (borrower != nullptr) request = wire::Inspect{borrower->id(), buffer(), true};
  lock.unlock();
  Response response = session_->call(std::move(request));
  if (std::holds_alternative<wire::Failure>(response.reply.result)) response.raise();
  if (response.descriptors.empty() || response.reply.attachments.front().segment != segment_id())
    fail_without_descriptors();
  return response;
}

bool PoolStorage::may_be_held_elsewhere() const { return session_->holds().may_be_held_elsewhere(*this); }

void PoolStorage::wait_for_fence() {
  if (device_ != nullptr) require_usable_driver(*this);
  // A frozen buffer's streams only read it, and this process's own hold covers them.
  if (has_streams() && !frozen()) wait_for_streams(*this);
  if (device_mapping_ == nullptr) return;
  if (const auto fence = device_mapping_->fence()) fence->wait();
}

void PoolStorage::freeze(bool confirmed) {
  if (grant_.writable && !frozen()) access_ = confirmed ? Access::frozen : Access::read;
}

void PoolStorage::reclaim(Nanos timeout) {
  if (!grant_.writable) {
    fail(Code::permission_denied,
         "only a tensor that this process could once write can be reclaimed; use make_mut() or clone()");
  }
  if (writable() && !may_be_held_elsewhere()) return;
  if (child_needs() == ChildNeeds::buffer) {
    fail(Code::timeout, "the buffer may still be held by a forked child that the daemon does not know of; use clone()");
  }
  timeout = await_members(timeout);
  if (!frozen_alone_ || !try_reclaim_alone(timeout)) {
    session_->ask<wire::Done>(wire::Reclaim{hold(), timeout});
  }
  frozen_alone_ = false;
  access_ = Access::write;
}

// Such a message may have no loan at the moment, so the daemon does not know that it is needed.
Nanos PoolStorage::await_members(Nanos timeout) {
  Lock lock = session_->lock();
  if (loans(lock).kept == 0) return timeout;
  const Nanos deadline = later_by(monotonic_now(), timeout);
  for (Nanos pause = 20 * kMicrosecond; true; pause = std::min(2 * pause, kMillisecond)) {
    session_->channels().end_taken(lock);
    const Nanos left = deadline == kNever ? kNever : time_until(deadline, monotonic_now());
    if (loans(lock).kept == 0) return left;
    if (left == 0) fail(Code::timeout, "timed out: the tensor is in a message that a group has yet to take or answer");
    const Unlocked unlocked(lock);
    nap(std::min(pause, left));
  }
}

// Without the daemon, if the buffer was this process's alone when it was sent and its loans come back soon.
bool PoolStorage::try_reclaim_alone(Nanos timeout) {
  const Nanos patience = later_by(monotonic_now(), std::min(timeout, session_->connection().address().spin));
  while (is_on_loan()) {
    if (monotonic_now() >= patience) return false;
  }
  return session_->holds().try_reclaim(session_->lock(), *this);
}

bool PoolStorage::is_on_loan() {
  const Lock lock = session_->lock();
  if (loans(lock).out > 0) session_->channels().sweep(lock);
  return loans(lock).out > 0;
}

std::uint64_t PoolStorage::ref_count() {
  require_hold();
  if (!may_be_held_elsewhere() && !(frozen() && is_on_loan())) return handles();
  const auto holders = session_->ask<wire::Holders>(wire::CountHolders{hold()});
  const std::uint64_t own = session_->holds().handles_on(session_->lock(), holders.own);
  return handles() + holders.others + (child_needs() == ChildNeeds::buffer ? 1 : 0) + own;
}

[[gnu::flatten]] void PoolStorage::last_handle_gone() noexcept {
  may_have_device_work() ? release_after_device() : session_->release(this);
}

void PoolStorage::release_after_device() noexcept {
  auto fence = both(last_fence(*this), device_mapping_ != nullptr ? device_mapping_->fence() : nullptr);
  session_->release_after(this, std::move(fence));
}

bool same_buffer(Storage& one, Storage& other) {
  const PoolStorage* first = as_pool_storage(one);
  const PoolStorage* second = as_pool_storage(other);
  return first != nullptr && second != nullptr && &first->session() == &second->session() &&
         first->buffer() == second->buffer();
}

Control PoolStorage::find_control() {
  const std::atomic<std::uint32_t>& token = session_->holds().ledger().header().lock_token;
  // A forked child gets its token when the daemon takes it in, which is before any reply. A frozen buffer
  // does without meanwhile.
  const bool without_token = token.load() == 0 && frozen();
  if (!without_token && token.load() == 0) session_->call(wire::GetStatus{});
  const Lock lock = session_->lock();
  Mappings& mappings = session_->mappings(lock);
  const Control found{&mappings.cell(pool(), cell_index()),
                      static_cast<shared::LockToken>(mappings.can_lock(pool()) ? token.load() : 0)};
  return without_token ? found : remember(found);
}

}  // namespace tensord::detail
