#include "base/at_exit.hpp"
#include "devices/streams.hpp"
#include "tensors/tensor_access.hpp"
#include "threads/fork_exclusion.hpp"

namespace tensord {
namespace {

enum Mode : std::uint8_t { kFrozen, kShared, kExclusive, kUnlocked };

[[noreturn]] void fail_timeout(bool exclusive) {
  fail(Code::timeout, "timed out waiting to ", exclusive ? "write" : "read", " the tensor: another guard has its lock");
}

// The lock covers the work that was queued under it. If that cannot be waited for, the lock must still be left.
void finish_queued_work(const detail::Storage& storage) noexcept {
  try {
    wait_for_streams(storage);
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch)
  }
}

}  // namespace

Guard::Guard(const Tensor& tensor, bool exclusive, double timeout_seconds) {
  const detail::TensorState& target = exclusive ? detail::writable_state_of(tensor) : detail::state_of(tensor);
  detail::Storage& storage = *target.storage;
  const auto [cell, token] = storage.control();
  Nanos timeout = timeout_seconds == kForever.count() ? kNever : from_seconds(timeout_seconds);
  memory::Mapping* mapping = storage.device_mapping();
  const Nanos deadline = mapping != nullptr ? later_by(monotonic_now(), timeout) : kNever;
  const auto await_device = [&] {
    if (deadline != kNever && !mapping->await_device(exclusive, time_until(deadline, monotonic_now()))) {
      fail(Code::timeout, "timed out waiting to ", exclusive ? "write" : "read",
           " the tensor: a device is still working on it");
    }
  };
  // Before the lock too, because giving up a write lock raises the version.
  if (deadline != kNever) {
    await_device();
    timeout = time_until(deadline, monotonic_now());
  }
  const ByteRange written = exclusive ? target.layout.extent() : ByteRange{};

  if (exclusive) {
    if (!cell->lock(token, written, timeout)) fail_timeout(true);
    state_.mode = kExclusive;
  } else if (storage.frozen()) {
    state_.mode = kFrozen;
  } else if (token != 0) {
    state_.seat = cell->lock_shared(token, timeout);
    if (state_.seat == shared::kSeats) fail_timeout(false);
    state_.mode = kShared;
  } else {
    const std::optional<std::uint64_t> version = cell->begin_unlocked_read(timeout);
    if (!version) fail_timeout(false);
    state_.version = *version;
    state_.mode = kUnlocked;
  }

  storage.add_handle();
  state_.storage = &storage;
  state_.dtype = target.layout.dtype();
  state_.forks = detail::fork_depth.load(std::memory_order_relaxed);
  if (mapping != nullptr) {
    AtExit unlock([this] { leave(); });
    await_device();
    mapping->begin_access(exclusive);
    unlock.dismiss();
  }
  // Only now, so that leaving above ends no access and mends nothing.
  state_.data = target.first_element();
  state_.begin = written.begin;
  state_.end = written.end;
  state_.torn = cell->any_torn() && cell->torn(target.layout.extent());
}

Guard::Guard(Guard&& other) noexcept : state_(std::exchange(other.state_, {})) {}

Guard& Guard::operator=(Guard&& other) noexcept {
  if (this == &other) return *this;
  leave();
  state_ = std::exchange(other.state_, {});
  return *this;
}

Guard::~Guard() { leave(); }

void Guard::close() {
  if (!leave()) fail(Code::changed, "the tensor was written while it was being read; read it again");
}

bool Guard::leave() noexcept {
  const auto storage = detail::StorageRef::adopt(std::exchange(state_.storage, nullptr));
  // A pool's lock stays with the parent of a fork. The lock of `mem` was copied with the heap.
  if (!storage || (storage->in_pool() && state_.forks != detail::fork_depth.load(std::memory_order_relaxed)))
    return true;
  if (memory::Mapping* mapping = storage->device_mapping(); mapping != nullptr && state_.data != nullptr)
    mapping->end_access(state_.mode == kExclusive);
  if (storage->has_streams() && state_.mode != kFrozen) finish_queued_work(*storage);
  shared::ControlCell& cell = *storage->control().cell;
  if (state_.mode == kShared) cell.unlock_shared(state_.seat);
  if (state_.mode == kExclusive) cell.unlock({state_.begin, state_.end});
  return state_.mode != kUnlocked || cell.unchanged_since(state_.version);
}

void* Guard::checked_data() const {
  if (state_.storage == nullptr) fail(Code::closed, "the guard is closed");
  return state_.data;
}

void* Guard::checked_data(DType dtype) const {
  detail::require_dtype(state_.dtype, dtype, checked_data());
  return state_.data;
}

}  // namespace tensord
