#pragma once

#include <atomic>
#include <forward_list>
#include <vector>

#include "threads/session_lock.hpp"
#include "wire/messages.hpp"

namespace tensord::detail {

// The daemon's pools, which any thread may read without a lock. A restart may replace the list with a longer one, but
// every list stays valid as long as the directory.
class PoolDirectory {
 public:
  static constexpr std::uint32_t kNoPool = UINT32_MAX;

  explicit PoolDirectory(std::vector<wire::Pool> pools);

  [[nodiscard]] const std::vector<wire::Pool>& list() const { return *current_.load(std::memory_order_acquire); }
  // Where a tensor goes that asks for nothing else, or kNoPool.
  [[nodiscard]] std::uint32_t default_pool() const { return default_pool_.load(std::memory_order_relaxed); }
  // An equal list keeps its address, so comparing addresses tells whether the pools have changed.
  void replace(Locked /*lock*/, std::vector<wire::Pool> pools) { publish(std::move(pools)); }

 private:
  void publish(std::vector<wire::Pool> pools);

  std::forward_list<std::vector<wire::Pool>> lists_;
  std::atomic<const std::vector<wire::Pool>*> current_ = nullptr;
  std::atomic<std::uint32_t> default_pool_ = kNoPool;
};

}  // namespace tensord::detail
