#include "buffers/pool_storage.hpp"

#include "devices/streams.hpp"
#include "session/session.hpp"

namespace tensord::detail {

PoolStorage::PoolStorage(std::shared_ptr<Session> session, const wire::Grant& grant,
                         std::shared_ptr<const MappedSegment> segment)
    : Storage(segment->mapping->data() + grant.offset, grant.length,
              static_cast<Memory>(session->pools().at(grant.pool).memory),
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
  if (!has_hold()) session_->obtain_hold(*this);
  return hold();
}

Response PoolStorage::reopen() const { return session_->reopen(*this); }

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
  if (writable() && !session_->may_be_held_elsewhere(*this)) return;
  if (child_needs() == ChildNeeds::buffer) {
    fail(Code::timeout, "the buffer may still be held by a forked child that the daemon does not know of; use clone()");
  }
  if (!frozen_alone_ || !session_->try_reclaim(*this, timeout)) {
    session_->ask<wire::Done>(wire::Reclaim{hold(), timeout});
  }
  frozen_alone_ = false;
  access_ = Access::write;
}

std::uint64_t PoolStorage::ref_count() {
  require_hold();
  if (!session_->may_be_held_elsewhere(*this) && !(frozen() && session_->is_on_loan(*this))) return handles();
  const auto holders = session_->ask<wire::Holders>(wire::CountHolders{hold()});
  return handles() + holders.others + (child_needs() == ChildNeeds::buffer ? 1 : 0) + session_->handles_on(holders.own);
}

void PoolStorage::last_handle_gone() noexcept {
  if (device_mapping_ == nullptr && !has_streams()) return session_->release(this);
  auto fence = both(stream_fence(), device_mapping_ != nullptr ? device_mapping_->fence() : nullptr);
  delete_stream_list();
  session_->release_after(this, std::move(fence));
}

bool same_buffer(Storage& one, Storage& other) {
  const PoolStorage* first = as_pool_storage(one);
  const PoolStorage* second = as_pool_storage(other);
  return first != nullptr && second != nullptr && &first->session() == &second->session() &&
         first->buffer() == second->buffer();
}

Control PoolStorage::find_control() {
  if (!session_->has_lock_token()) {
    if (frozen()) return session_->control_of(*this);
    // A forked child gets its token when the daemon takes it in, which is before any reply.
    session_->call(wire::GetStatus{});
  }
  return remember(session_->control_of(*this));
}

}  // namespace tensord::detail
