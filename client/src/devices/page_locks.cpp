#include "devices/page_locks.hpp"

#include "buffers/pool_storage.hpp"
#include "devices/streams.hpp"
#include "memory/mappers.hpp"
#include "tensors/tensor_access.hpp"

namespace tensord {

bool detail::is_page_locked(Storage& storage) {
  const PoolStorage* pooled = as_pool_storage(storage);
  return pooled != nullptr && pooled->segment().page_locked.load(std::memory_order_acquire) &&
         !memory::host_device_kind().inherited();
}

bool Tensor::is_pinned() const { return is_page_locked(*detail::state_of(*this).storage); }

bool Tensor::pin() const {
  detail::Storage& storage = *detail::state_of(*this).storage;
  if (storage.memory() != Memory::shm) {
    fail(Code::unsupported, "only shm memory can be pinned, and this is ", to_string(memory()), "; use to() first");
  }
  memory::Device& device = detail::device_for_host_memory(nullptr);
  static std::mutex locking;
  const std::lock_guard lock(locking);
  const detail::MappedSegment& segment = pool_storage_in(storage).segment();
  // Whole, because the driver refuses a copy that is only partly inside a lock.
  if (!segment.page_lock) segment.page_lock = device.page_lock(segment.mapping->data(), segment.size, segment.writable);
  segment.page_locked = segment.page_lock != nullptr;
  return segment.page_locked;
}

}  // namespace tensord
