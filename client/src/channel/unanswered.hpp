#pragma once

#include <cassert>
#include <cstdint>
#include <map>
#include <vector>

#include "shared/link.hpp"

namespace tensord::detail {

// At a sender: the requests in one link that have had no last reply, by sequence. Each has a slot, for its word.
class Unanswered {
 public:
  struct Entry {
    std::uint8_t slot = 0;
    bool has_begun = false;  // A part of its answer has come.
  };

  [[nodiscard]] bool empty() const { return entries_.empty(); }
  [[nodiscard]] bool full() const { return entries_.size() == shared::kMaxRequests; }
  [[nodiscard]] std::uint64_t oldest() const { return entries_.begin()->first; }
  [[nodiscard]] const std::map<std::uint64_t, Entry>& entries() const { return entries_; }
  [[nodiscard]] Entry* find(std::uint64_t sequence) {
    const auto found = entries_.find(sequence);
    return found == entries_.end() ? nullptr : &found->second;
  }

  // Returns its slot.
  std::uint8_t add(std::uint64_t sequence) {
    assert(!full());
    const auto slot = static_cast<std::uint8_t>(free_slots_.empty() ? entries_.size() : free_slots_.back());
    if (!free_slots_.empty()) free_slots_.pop_back();
    entries_.emplace(sequence, Entry{slot});
    return slot;
  }
  // Returns whether it was there.
  bool remove(std::uint64_t sequence) {
    const auto node = entries_.extract(sequence);
    if (node) free_slots_.push_back(node.mapped().slot);
    return static_cast<bool>(node);
  }

 private:
  std::map<std::uint64_t, Entry> entries_;
  std::vector<std::uint8_t> free_slots_;
};

}  // namespace tensord::detail
