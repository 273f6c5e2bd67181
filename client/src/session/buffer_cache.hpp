#pragma once

#include <array>
#include <bit>
#include <vector>

#include "base/sizes.hpp"
#include "session/hold_table.hpp"
#include "session/size_history.hpp"

namespace tensord::detail {

// Storages that must be destroyed after the session's lock is released, because each may be the session's last owner.
using Garbage = std::vector<std::unique_ptr<PoolStorage>>;

// The buffers that a client has released and may use again without asking, by size class. It owns them. The daemon may
// revoke any of them at any time, and the ledger settles that race. The most recent is reused first, because it is
// likeliest to be in the CPU's cache.
class BufferCache {
 public:
  explicit BufferCache(HoldTable& holds) : holds_(holds) {}
  BufferCache(const BufferCache&) = delete;
  BufferCache& operator=(const BufferCache&) = delete;
  // Each entry keeps the session, and so the cache, alive.
  ~BufferCache() { assert(count_ == 0); }

  [[nodiscard]] bool empty(Locked /*lock*/) const { return count_ == 0; }
  [[nodiscard]] bool full(Locked /*lock*/) const { return count_ == kMostBuffers; }
  // Marks a cacheable storage's hold as cached in the ledger, if it may be. It is put in once its loans are back.
  [[nodiscard]] bool try_mark(Locked lock, const PoolStorage& storage) noexcept;
  void put(Locked lock, PoolStorage* storage);
  // Returns a storage with one handle, or null if none fits. The caller must own the session too.
  PoolStorage* reuse(Locked lock, std::uint32_t pool, std::uint64_t length);

  // Follows a miss of 1 MiB or more. Unless such sizes recur, it gives back the large buffers that the daemon can join
  // and cut anew.
  [[nodiscard]] Garbage make_way_for(Locked lock, std::uint32_t pool, std::uint64_t length);
  [[nodiscard]] Garbage remove_revoked(Locked lock);
  // Their holds are the caller's to give back.
  [[nodiscard]] Garbage remove_all(Locked lock);

 private:
  static constexpr std::size_t kMostBuffers = 4096;
  static constexpr std::size_t kMostTries = 32;

  // Four classes for each doubling.
  static std::size_t class_of(std::uint64_t size) {
    const int shift = static_cast<int>(std::bit_width(size)) - 3;
    return 4 * shift + (size >> shift & 3);
  }
  PoolStorage* take(Locked lock, std::uint32_t pool, std::uint64_t length);
  [[gnu::noinline]] PoolStorage* search(std::uint32_t pool, std::uint64_t wanted);
  [[gnu::noinline]] void file_newest();
  [[gnu::noinline, gnu::cold]] void discard_revoked(Locked lock, PoolStorage* storage);
  template <class Predicate>
  Garbage remove_if(Locked lock, Predicate predicate);

  HoldTable& holds_;
  std::size_t count_ = 0;
  // It is in no class yet, because a loop usually asks for just that size next.
  PoolStorage* newest_ = nullptr;
  std::array<std::vector<PoolStorage*>, 4 * std::bit_width(kMaxBytes)> classes_;
  SizeHistory large_misses_;
  std::uint64_t revocations_seen_ = 0;
};

}  // namespace tensord::detail
