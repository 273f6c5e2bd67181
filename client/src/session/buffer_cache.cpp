#include "session/buffer_cache.hpp"

#include <algorithm>

namespace tensord::detail {
namespace {

// The lock makes this the only writer.
void count(Locked /*lock*/, std::atomic<std::uint64_t>& counter) {
  counter.store(counter.load(std::memory_order_relaxed) + 1, std::memory_order_relaxed);
}

}  // namespace

bool BufferCache::try_mark(Locked lock, const PoolStorage& storage) noexcept {
  assert(storage.cacheable());
  if (full(lock) || holds_.fork_in_flight() || !holds_.ledger().try_cache(storage.hold())) return false;
  count(lock, holds_.ledger().header().counters[storage.pool()].returned);
  return true;
}

void BufferCache::put([[maybe_unused]] Locked lock, PoolStorage* storage) {
  assert(!full(lock) && storage->handles() == 0 && storage->loans(lock).out == 0);
  if (newest_ != nullptr) file_newest();
  newest_ = storage;
  ++count_;
}

void BufferCache::file_newest() {
  if (newest_ != nullptr) classes_[class_of(newest_->size())].push_back(newest_);
  newest_ = nullptr;
}

PoolStorage* BufferCache::reuse(Locked lock, std::uint32_t pool, std::uint64_t length) {
  while (PoolStorage* storage = take(lock, pool, length)) {
    if (holds_.ledger().try_reuse(storage->hold(), length)) {
      count(lock, holds_.ledger().header().counters[pool].hits);
      storage->begin_use(lock, length);
      return storage;
    }
    discard_revoked(lock, storage);
  }
  return nullptr;
}

void BufferCache::discard_revoked(Locked lock, PoolStorage* storage) {
  holds_.give_back(lock, storage->hold());
  holds_.forget(lock, *storage);
  delete storage;
}

PoolStorage* BufferCache::take(Locked /*lock*/, std::uint32_t pool, std::uint64_t length) {
  const std::uint64_t wanted = round_up(length + (length == 0 ? 1 : 0), kAlignment);
  if (newest_ == nullptr || newest_->size() != wanted || newest_->pool() != pool) return search(pool, wanted);
  --count_;
  return std::exchange(newest_, nullptr);
}

PoolStorage* BufferCache::search(std::uint32_t pool, std::uint64_t wanted) {
  file_newest();
  for (std::size_t size_class = class_of(wanted); size_class <= class_of(wanted + wanted / 4); ++size_class) {
    std::vector<PoolStorage*>& buffers = classes_[size_class];
    for (std::size_t age = 1; age <= std::min(buffers.size(), kMostTries); ++age) {
      PoolStorage* storage = buffers[buffers.size() - age];
      if (storage->pool() != pool || !fits_for_reuse(storage->size(), wanted)) continue;
      buffers[buffers.size() - age] = buffers.back();
      buffers.pop_back();
      --count_;
      return storage;
    }
  }
  return nullptr;
}

template <class Predicate>
Garbage BufferCache::remove_if(Locked lock, Predicate predicate) {
  Garbage removed;
  file_newest();
  for (std::vector<PoolStorage*>& buffers : classes_) {
    std::erase_if(buffers, [&](PoolStorage* storage) { return predicate(*storage) && removed.emplace_back(storage); });
  }
  count_ -= removed.size();
  for (const auto& storage : removed) holds_.forget(lock, *storage);
  return removed;
}

Garbage BufferCache::make_way_for(Locked lock, std::uint32_t pool, std::uint64_t length) {
  if (large_misses_.is_recurring(length) || count_ == 0) return {};
  Garbage removed = remove_if(lock, [pool](const PoolStorage& storage) {
    return storage.pool() == pool && storage.size() >= kMiB && storage.segment().sparse;
  });
  for (const auto& storage : removed) holds_.give_back(lock, storage->hold());
  return removed;
}

Garbage BufferCache::remove_revoked(Locked lock) {
  const std::uint64_t revocations = holds_.ledger().header().revocations.load(std::memory_order_acquire);
  if (std::exchange(revocations_seen_, revocations) == revocations) return {};
  return remove_if(lock, [this](const PoolStorage& storage) { return !holds_.is_cached(storage.hold()); });
}

Garbage BufferCache::remove_all(Locked lock) {
  // The child of a fork goes on with a new ledger.
  revocations_seen_ = 0;
  return remove_if(lock, [](const PoolStorage&) { return true; });
}

}  // namespace tensord::detail
