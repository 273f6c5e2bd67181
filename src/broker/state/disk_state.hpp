#pragma once

#include <map>
#include <set>

#include "broker/state/records.hpp"

namespace tensord::broker {

using NamesByUse = std::set<std::pair<Nanos, std::string>>;

// What a copy takes on its disk: its file, in whole blocks.
std::uint64_t disk_size(const std::vector<std::uint64_t>& lengths);

struct DiskUsage {
  // The number that the disk's catalogue was marked with when its copies were read, or 0.
  std::uint64_t visit = 0;
  std::set<std::pair<std::string, Uid>> put_meanwhile;  // See PutNoted. Empty unless that number is 0.
  // Of the copies, and of the files that are being written.
  std::uint64_t bytes = 0;
  std::map<Uid, std::uint64_t> charged;
  std::uint64_t copies = 0;
  std::uint64_t persistent_copies = 0;
  std::map<Uid, NamesByUse> evictable;  // By owner, if it has any.
  std::set<ChangeId> spills;

  bool operator==(const DiskUsage&) const = default;
};

// What the pools' disks hold, and what is on its way to or from them. Only State::apply() changes it.
//
// A name can be in memory, have a copy here, or both. If both, they are the same revision.
struct DiskState {
  // Null if it has none.
  [[nodiscard]] const Copy* copy_of(const std::string& name) const {
    const auto found = copies.find(name);
    return found == copies.end() ? nullptr : &found->second;
  }
  bool operator==(const DiskState&) const = default;

  std::map<std::string, Copy> copies;
  std::set<std::pair<Nanos, std::string>> expiries;
  std::uint64_t only_on_disk = 0;  // How many of the copies' names are not in memory.

  std::map<ChangeId, Change> changes;
  // The changes under way for each name. Meanwhile no request may change that name.
  std::set<std::pair<std::string, ChangeId>> changes_by_name;
  std::set<std::pair<ClientId, RequestId>> requests;  // Those that a change will answer.
  // By revision, the buffers that a copy is being read into.
  std::map<std::uint64_t, std::vector<BufferId>> fetches;
};

}  // namespace tensord::broker
