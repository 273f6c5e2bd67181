#pragma once

#include <deque>
#include <optional>

#include "base/sizes.hpp"
#include "shared/link.hpp"

namespace tensord::detail {

// The sizes of the newest parts of one answer. A caller that reads none must not fill the pool with large ones.
class RecentParts {
 public:
  static constexpr std::uint64_t kMostUnreadBytes = 64 * kMiB;

  [[nodiscard]] std::uint64_t count() const { return count_; }
  // How many parts can be unread once one of this size has been added. It is at least 1.
  std::uint64_t most_unread_with(std::uint64_t bytes) {
    if (!sizes_) sizes_.emplace();
    while (!sizes_->empty() && (sizes_->size() >= shared::kMaxUnreadParts || total_ + bytes > kMostUnreadBytes)) {
      total_ -= sizes_->front();
      sizes_->pop_front();
    }
    return sizes_->size() + 1;
  }
  // After most_unread_with().
  void add(std::uint64_t bytes) {
    if (sizes_) sizes_->push_back(bytes);
    total_ += bytes;
    ++count_;
  }

 private:
  std::optional<std::deque<std::uint64_t>> sizes_;  // An empty deque takes the heap, which a plain request must not.
  std::uint64_t total_ = 0;
  std::uint64_t count_ = 0;
};

}  // namespace tensord::detail
