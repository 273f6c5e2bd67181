#include "broker/disk/copies.hpp"

#include "base/fail.hpp"
#include "broker/policy/limits.hpp"
#include "broker/state/oldest_first.hpp"
#include "shared/control.hpp"

namespace tensord::broker {

void remove_from_memory(Context& context, Holds& holds, const std::string& name) {
  const Name& entry = context.state().names.at(name);
  const std::uint64_t revision = entry.revision;
  const StoredValue removed{entry.value.parts};
  context.commit(NameRemoved{name});
  holds.name_dropped(name, revision, removed);
}

const char* Copies::obstacle_to(const StoredValue& value) const {
  for (const Part& part : value.parts) {
    const Buffer& buffer = context_.buffer(part.buffer);
    if (context_.config(buffer.pool).memory != Memory::shm) return "it is not in shm memory; copy it there first";
    if (buffer.pool != pool_of(value)) return "its tensors lie in several pools; give it a pool, to copy them there";
    // The mark would not come back with it.
    if (context_.control_cell(buffer).any_torn()) return "a writer has died in the middle of it; write it again";
  }
  return nullptr;
}

std::uint64_t Copies::beyond_quota(const Need& need) const {
  const std::uint64_t charged = balance_of(context_.usage(need.pool).disk.charged, need.uid) + need.bytes;
  return excess(excess(charged, need.erased), disks_.status(need.pool).quota.value_or(UINT64_MAX));
}

bool Copies::make_room(const Need& need, std::string_view spared) {
  const DiskStatus& status = disks_.status(need.pool);
  if (need.bytes > std::min(status.capacity, status.quota.value_or(UINT64_MAX))) return false;
  const std::uint64_t bytes = excess(context_.usage(need.pool).disk.bytes + need.bytes, need.erased);
  std::vector<std::string> victims;
  if (!choose(need.pool, need.uid, beyond_quota(need), excess(bytes, status.capacity), spared, victims)) return false;
  drop(victims);
  return true;
}

bool Copies::choose(PoolId pool, Uid uid, std::uint64_t own, std::uint64_t any, std::string_view spared,
                    std::vector<std::string>& victims) const {
  // The user's own come first, since they count for both.
  OldestFirst::Use last_own;
  for (const bool for_quota : {true, false}) {
    OldestFirst oldest;
    if ((for_quota ? own : any) != 0) oldest.add(context_.usage(pool).disk.evictable);
    if (for_quota) oldest.keep_only(uid);
    while ((for_quota ? own : any) != 0) {
      const OldestFirst::Use* use = oldest.next();
      if (use == nullptr) return false;
      const Copy& copy = context_.state().disks.copies.at(use->second);
      const bool is_chosen = !for_quota && copy.owner == uid && *use <= last_own;
      if (is_chosen || use->second == spared || disks_.is_changing(use->second)) continue;
      if (for_quota) last_own = *use;
      own = excess(own, disk_size(copy.lengths));
      any = excess(any, disk_size(copy.lengths));
      victims.push_back(use->second);
    }
  }
  return true;
}

void Copies::refuse(const Need& need) const {
  const DiskStatus& status = disks_.status(need.pool);
  const bool by_quota = beyond_quota(need) != 0;
  fail(Code::out_of_memory, disks_.label(need.pool), " has no room for ", format_bytes(need.bytes), ": ",
       by_quota ? cat("user ", need.uid, " has reached its disk_quota of ", format_bytes(status.quota.value_or(0)))
                : cat("its disk_capacity is ", format_bytes(status.capacity)),
       "; remove persistent names, or raise that in the daemon's config");
}

bool Copies::make_way_for(const Change& change) {
  std::uint64_t bytes = 0;
  for (const ChangeItem& item : change.items) {
    if (item.writes && item.entry) bytes += disk_size(lengths_of(context_.state(), item.entry->value));
  }
  std::vector<std::string> victims;
  if (bytes == 0 || !choose(change.pool, 0, 0, bytes, {}, victims)) return false;
  drop(victims);
  return true;
}

void Copies::drop(const std::vector<std::string>& names) {
  std::map<PoolId, std::vector<ChangeItem>> by_pool;
  for (const std::string& name : names) {
    const Copy& copy = context_.state().disks.copies.at(name);
    by_pool[copy.pool].push_back({.name = name, .erases = copy.revision});
    ++context_.counters().pools[copy.pool].disk_drops;
    context_.commit(CopyRemoved{name});
  }
  for (auto& [pool, items] : by_pool) erase(pool, std::move(items));
}

void Copies::erase(PoolId pool, std::vector<ChangeItem> items) {
  if (!items.empty()) begin({.kind = Change::Kind::drop, .pool = pool, .items = std::move(items)});
}

ChangeId Copies::begin(Change change) {
  const ChangeId id = context_.next_id();
  context_.commit(ChangeBegun{id, std::move(change)});
  return id;
}

void Copies::add(PoolId pool, const std::string& key, const Name& name) {
  ++context_.counters().pools[pool].disk_writes;
  context_.commit(CopySet{key,
                          {pool, name.revision, name.value.owner, lengths_of(context_.state(), name.value),
                           name.value.content, name.since, name.expiry, name.persistent, name.used}});
}

}  // namespace tensord::broker
