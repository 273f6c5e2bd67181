#pragma once

#include <span>

#include "session/buffer_cache.hpp"
#include "session/pool_directory.hpp"

namespace tensord::detail {

// Takes each of a session's buffers from its grant to its end. A buffer is in use while it has handles, is set aside
// while only its loans are out, and then goes to the cache, back to its lender or back to the daemon. Once the session
// is closed, the last buffer in use ends the client. Nothing here waits or asks the daemon.
class BufferLifecycle {
 public:
  // The references are kept.
  BufferLifecycle(const std::shared_ptr<Connection>& connection, const PoolDirectory& pools, HoldTable& holds,
                  Guarded<Mappings, Locked>& mappings, BufferCache& cache)
      : connection_(connection), pools_(pools), holds_(holds), mappings_(mappings), cache_(cache) {}

  // Maps what came with the response. Returns the grant's segment, or null if the grant needs more than that.
  std::shared_ptr<const MappedSegment> map(Locked lock, const wire::Grant& grant, Response& response);

  // The three ways to come into use. The first two return a storage with one handle, or null if map() does or the cache
  // has nothing. `owner` is what the storage keeps alive.
  PoolStorage* take(Locked lock, std::shared_ptr<Session> owner, const wire::Grant& grant, Response& response);
  PoolStorage* reuse(Locked lock, std::uint32_t pool, std::uint64_t length);
  void begin_borrowing(Locked lock, PoolStorage& storage, PoolStorage::Borrowed loan, std::uint64_t length) noexcept;
  // These go straight to the cache.
  void add_spares(Locked lock, const std::shared_ptr<Session>& owner, std::span<const wire::Grant> spares);

  // Takes a storage whose last handle has gone, and returns it if it is garbage.
  [[nodiscard]] std::unique_ptr<PoolStorage> release(Locked lock, PoolStorage* storage) noexcept;
  // One of its loans is back. The caller must own the session too.
  void end_loan(Locked lock, PoolStorage* storage) noexcept;

  // Empties the cache for good.
  [[nodiscard]] Garbage close(Locked lock) noexcept;
  [[nodiscard]] bool any_in_use(Locked /*lock*/) const { return in_use_ > 0; }
  [[nodiscard]] bool has_ended(Locked /*lock*/) const { return ended_; }
  void require_not_ended(Locked lock) const;

  // The child of a fork gets neither the cache nor the buffers whose release was `pending`. One that the daemon does
  // not know of counts as closed, so that its last release lets go of the parent's presence.
  void restart_in_child(Locked lock, std::size_t pending, bool known_to_daemon) noexcept;

 private:
  PoolStorage* add_storage(Locked lock, std::shared_ptr<Session> owner, const wire::Grant& grant,
                           std::shared_ptr<const MappedSegment> segment);
  bool try_mark_cached(Locked lock, const PoolStorage& storage) noexcept {
    return storage.cacheable() && !closed_ && cache_.try_mark(lock, storage);
  }
  void set_aside(Locked lock, PoolStorage& storage) noexcept;
  [[nodiscard]] std::unique_ptr<PoolStorage> dispose(Locked lock, PoolStorage* storage) noexcept;
  [[nodiscard]] bool is_still_cached(Locked lock, const PoolStorage& storage) const noexcept {
    return !closed_ && !cache_.full(lock) && holds_.is_cached(storage.hold());
  }
  [[gnu::noinline]] void dispose_after_loans(Locked lock, PoolStorage* storage) noexcept;
  [[gnu::noinline, gnu::cold]] void end_if_unused(Locked lock) noexcept;

  const std::shared_ptr<Connection>& connection_;
  const PoolDirectory& pools_;
  HoldTable& holds_;
  Guarded<Mappings, Locked>& mappings_;
  BufferCache& cache_;
  std::size_t in_use_ = 0;
  bool closed_ = false;
  bool ended_ = false;
};

}  // namespace tensord::detail
