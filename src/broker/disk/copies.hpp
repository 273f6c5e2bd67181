#pragma once

#include "broker/disk/disks.hpp"
#include "broker/lifetime/holds.hpp"

namespace tensord::broker {

// It keeps its copy, if it has one. The name must be in memory.
void remove_from_memory(Context& context, Holds& holds, const std::string& name);

// The copies of names on the pools' disks, and the room for them. A copy that is dropped is gone for readers at once,
// but its name cannot be changed until the disk has followed, so no power cut can bring it back over a later value.
class Copies {
 public:
  // What a change is about to write and erase for one user.
  struct Need {
    PoolId pool = 0;
    Uid uid = 0;
    std::uint64_t bytes = 0;
    std::uint64_t erased = 0;
  };

  Copies(Context& context, const Disks& disks) : context_(context), disks_(disks) {}

  // Why the value cannot go to a disk, or null.
  [[nodiscard]] const char* obstacle_to(const StoredValue& value) const;
  [[nodiscard]] PoolId pool_of(const StoredValue& value) const {
    return context_.buffer(value.parts.front().buffer).pool;
  }

  // Drops the least recently used evictable copies until it fits, and none unless it then does. For a quota it drops
  // only the user's own. Returns whether it fits.
  bool make_room(const Need& need, std::string_view spared = {});
  [[noreturn]] void refuse(const Need& need) const;
  // For a file system that is full before the capacity is: drops as much as the change writes, and returns whether
  // there was that much.
  bool make_way_for(const Change& change);

  // Each must have a copy. One that is in memory stays there.
  void drop(const std::vector<std::string>& names);
  // The items' copies are not in the state.
  void erase(PoolId pool, std::vector<ChangeItem> items);
  ChangeId begin(Change change);
  // For a value that has been written.
  void add(PoolId pool, const std::string& key, const Name& name);

 private:
  [[nodiscard]] std::uint64_t beyond_quota(const Need& need) const;
  // Returns whether that many bytes could be found.
  bool choose(PoolId pool, Uid uid, std::uint64_t own, std::uint64_t any, std::string_view spared,
              std::vector<std::string>& victims) const;

  Context& context_;
  const Disks& disks_;
};

}  // namespace tensord::broker
