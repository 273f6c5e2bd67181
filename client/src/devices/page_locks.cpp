#include "devices/page_locks.hpp"

#include <algorithm>

#include "devices/streams.hpp"
#include "memory/mappers.hpp"
#include "session/session.hpp"
#include "tensors/tensor_access.hpp"

namespace tensord {
namespace {

// Copies look at the locks while another thread is taking one, which is slow.
std::mutex taking_page_lock;
std::mutex listing_page_locks;

// What can be locked around the buffer without a later one lying only partly inside, where the driver would refuse to
// copy it. Nothing if the daemon allows no more.
std::optional<ByteRange> range_to_lock(detail::PoolStorage& storage) {
  const detail::MappedSegment& segment = storage.segment();
  if (!segment.sparse) return segment.range;
  // Nobody gives pages back any more.
  if (storage.session().connection().found_gone())
    return segment.has_page_locks ? std::nullopt : std::optional(segment.range);
  detail::Response response = storage.session().call(wire::Pin{storage.require_hold()});
  if (response.failed_with(Code::out_of_memory)) return std::nullopt;
  const auto [offset, size] = response.as<wire::Pinned>();
  return ByteRange{std::max(offset, segment.range.begin), std::min(offset + size, segment.range.end)};
}

}  // namespace

bool detail::is_page_locked(Storage& storage) {
  const PoolStorage* pooled = as_pool_storage(storage);
  if (pooled == nullptr || !pooled->segment().has_page_locks.load(std::memory_order_acquire) ||
      memory::host_device_kind().inherited()) {
    return false;
  }
  const ByteRange first_byte{pooled->offset_in_segment(), pooled->offset_in_segment() + 1};
  const std::lock_guard lock(listing_page_locks);
  return std::ranges::any_of(pooled->segment().page_locks,
                             [&](const MappedSegment::PageLock& any) { return any.range.overlaps(first_byte); });
}

bool Tensor::is_pinned() const { return is_page_locked(*detail::state_of(*this).storage); }

bool Tensor::pin() const {
  detail::Storage& storage = *detail::state_of(*this).storage;
  if (storage.memory() != Memory::shm) {
    fail(Code::unsupported, "only shm memory can be pinned, and this is ", to_string(memory()), "; use to() first");
  }
  memory::Device& device = detail::device_for_host_memory(nullptr);
  if (is_page_locked(storage)) return true;
  const std::optional<ByteRange> range = range_to_lock(pool_storage_in(storage));
  if (!range) return false;

  const std::lock_guard taking(taking_page_lock);
  if (is_page_locked(storage)) return true;
  const detail::MappedSegment& segment = pool_storage_in(storage).segment();
  auto taken = device.page_lock(segment.at(range->begin), range->size(), segment.writable);
  if (!taken) return false;
  const std::lock_guard listing(listing_page_locks);
  segment.page_locks.push_back({*range, std::move(taken)});
  segment.has_page_locks = true;
  return true;
}

}  // namespace tensord
