#pragma once

#include "broker/disk/copies.hpp"

namespace tensord::broker {

// Takes the names that were chosen for eviction out of memory. One that has a copy leaves at once. One that can have a
// copy is written first, and can be got meanwhile. Any other is gone.
class Spiller {
 public:
  Spiller(Context& context, Holds& holds, const Disks& disks, Copies& copies)
      : context_(context), holds_(holds), disks_(disks), copies_(copies) {}

  // Returns the latest spill that it has begun, or 0.
  ChangeId evict(const std::vector<std::string>& names, bool may_write);
  // The latest spill that is under way and worth waiting for, or 0.
  [[nodiscard]] ChangeId latest_in(PoolId pool) const;
  // For a spill that has ended. If it has failed, its names are evicted all the same.
  void finish(const Change& spill, bool is_written);

 private:
  [[nodiscard]] bool can_write(const std::string& key, const Name& name) const;
  void leave_memory(const std::string& key);

  Context& context_;
  Holds& holds_;
  const Disks& disks_;
  Copies& copies_;
};

}  // namespace tensord::broker
