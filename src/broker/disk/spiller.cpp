#include "broker/disk/spiller.hpp"

#include <algorithm>

namespace tensord::broker {

ChangeId Spiller::evict(const std::vector<std::string>& names, bool may_write) {
  // One change for each user, whose quota it must fit.
  struct Group {
    std::vector<ChangeItem> items;
    std::uint64_t bytes = 0;
  };
  std::map<std::pair<PoolId, Uid>, Group> groups;
  std::vector<const std::string*> others;
  for (const std::string& key : names) {
    const Name& name = context_.state().names.at(key);
    if (may_write && can_write(key, name)) {
      Group& group = groups[{copies_.pool_of(name.value), name.value.owner}];
      group.items.push_back({key, name, true});
      group.bytes += disk_size(lengths_of(context_.state(), name.value));
    } else {
      others.push_back(&key);
    }
  }
  for (const std::string* key : others) leave_memory(*key);

  ChangeId latest = 0;
  for (auto& [key, group] : groups) {
    const auto [pool, owner] = key;
    // If they do not all fit, the most recently used do.
    auto first = group.items.begin();
    for (; first != group.items.end() && !copies_.make_room({pool, owner, group.bytes}); ++first) {
      group.bytes -= disk_size(lengths_of(context_.state(), context_.state().names.at(first->name).value));
      leave_memory(first->name);
    }
    group.items.erase(group.items.begin(), first);
    if (!group.items.empty()) latest = copies_.begin({Change::Kind::spill, pool, std::move(group.items)});
  }
  return latest;
}

bool Spiller::can_write(const std::string& key, const Name& name) const {
  const PoolId pool = copies_.pool_of(name.value);
  return disks_.status(pool).spills && disks_.works(pool) && context_.state().disks.copy_of(key) == nullptr &&
         !name.value.parts.front().writable && !disks_.is_changing(key) && copies_.obstacle_to(name.value) == nullptr;
}

ChangeId Spiller::latest_in(PoolId pool) const {
  const std::set<ChangeId>& spills = context_.usage(pool).disk.spills;
  return spills.empty() || !disks_.works(pool) ? 0 : *spills.rbegin();
}

void Spiller::leave_memory(const std::string& key) {
  const Name& name = context_.state().names.at(key);
  ++context_.counters().pools[copies_.pool_of(name.value)].evictions;
  if (const Copy* copy = context_.state().disks.copy_of(key); copy != nullptr && copy->used != name.used)
    context_.commit(CopyUsed{key, name.used});
  remove_from_memory(context_, holds_, key);
}

void Spiller::finish(const Change& spill, bool is_written) {
  const auto is_unheld = [&](const Part& part) { return context_.buffer(part.buffer).holds.empty(); };
  for (const ChangeItem& item : spill.items) {
    if (!item.entry) continue;
    if (is_written) copies_.add(spill.pool, item.name, *item.entry);
    const auto name = context_.state().names.find(item.name);
    if (name != context_.state().names.end() && name->second.used == item.entry->used &&
        std::ranges::all_of(name->second.value.parts, is_unheld)) {
      leave_memory(item.name);
    }
  }
}

}  // namespace tensord::broker
