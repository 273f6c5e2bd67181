#pragma once

#include <tuple>
#include <vector>

#include "buffers/pool_storage.hpp"

namespace tensord::detail {

// The buffers that the program has released while a device is still working on them. Each comes out only once its fence
// is complete. If the fence fails it never does, so its hold lasts as long as the process, like a dead writer's.
class FencedReleases {
 public:
  struct Entry {
    PoolStorage* storage = nullptr;
    std::unique_ptr<memory::Fence> fence;
  };

  [[nodiscard]] bool empty() const { return entries_.empty(); }
  void add(PoolStorage* storage, std::unique_ptr<memory::Fence> fence) {
    entries_.push_back({storage, std::move(fence)});
  }

  // It does not wait.
  [[nodiscard]] std::vector<PoolStorage*> take_finished() {
    std::vector<PoolStorage*> finished;
    std::erase_if(entries_, [&](const Entry& entry) {
      if (!entry.fence->complete()) return entry.fence->failed();
      finished.push_back(entry.storage);
      return true;
    });
    return finished;
  }
  // For a caller that will wait for them itself.
  [[nodiscard]] std::vector<Entry> take_all() { return std::exchange(entries_, {}); }

  // Returns how many there were. A child must make no call to its parent's devices, not even to destroy a fence.
  std::size_t abandon_in_child() noexcept {
    for (Entry& entry : entries_) std::ignore = entry.fence.release();
    return take_all().size();
  }

 private:
  std::vector<Entry> entries_;
};

}  // namespace tensord::detail
