#pragma once

#include <algorithm>
#include <unordered_set>
#include <utility>
#include <vector>

#include "broker/state/records.hpp"

namespace tensord::daemon {

// Remembers which descriptors of segments and control tables one connection has been sent, so that each is sent once,
// and which of those segments have been retired since, so that the client is told to unmap them.
class Attachments {
 public:
  enum class Key : std::uint64_t {};
  static Key segment(broker::SegmentId id, bool writable) { return Key{id << 2 | (writable ? 1 : 0)}; }
  static Key control_table(broker::PoolId pool) { return Key{std::uint64_t{pool} << 2 | 2}; }

  [[nodiscard]] bool has(Key key) const { return keys_.contains(key); }
  void add(Key key) { keys_.insert(key); }
  // The client may have it mapped from an earlier connection, or from its parent.
  void assume_mapped(broker::SegmentId id) { keys_.insert(mapped(id)); }

  // Returns whether the client may have it mapped.
  bool retire(broker::SegmentId id) {
    if (keys_.erase(mapped(id)) + keys_.erase(segment(id, false)) + keys_.erase(segment(id, true)) == 0) return false;
    retired_.push_back(id);
    return true;
  }
  [[nodiscard]] bool has_yet_to_hear_of(broker::SegmentId id) const { return std::ranges::count(retired_, id) != 0; }
  // For the next reply.
  std::vector<broker::SegmentId> take_retired() { return std::exchange(retired_, {}); }

 private:
  static Key mapped(broker::SegmentId id) { return Key{id << 2 | 3}; }

  std::unordered_set<Key> keys_;
  std::vector<broker::SegmentId> retired_;
};

}  // namespace tensord::daemon
