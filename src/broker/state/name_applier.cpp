#include "broker/state/name_applier.hpp"

#include <algorithm>

namespace tensord::broker {
namespace {

// What is new mostly belongs at the end.
template <class Index>
void list(Index& index, typename Index::value_type entry, int sign) {
  if (sign > 0) {
    index.insert(index.end(), std::move(entry));
  } else {
    index.erase(entry);
  }
}

void list(std::map<Uid, NamesByUse>& by_owner, Uid owner, Nanos used, const std::string& key, int sign) {
  NamesByUse& names = by_owner[owner];
  list(names, {used, key}, sign);
  if (names.empty()) by_owner.erase(owner);
}

void move_in(NamesByUse& names, const std::string& key, Nanos from, Nanos to) {
  auto entry = names.extract({from, key});
  if (entry.empty()) throw std::out_of_range("the name's uses are not counted");
  entry.value().first = to;
  names.insert(names.end(), std::move(entry));
}

}  // namespace

void NameApplier::operator()(const NameSet& set) {
  const auto [name, is_new] = state_.names.insert(set.name);
  if (is_new) {
    if (sorts()) state_.sorted_names.insert(set.name);
    count_only_on_disk(set.name, -1);
  }
  count(set.name, name, -1);
  name = set.entry;
  count(set.name, name, +1);
  state_.last_revision = std::max(state_.last_revision, name.revision);
}

void NameApplier::operator()(const NameUsed& used) {
  Name& name = state_.names.at(used.name);
  if (!name.may_leave_memory()) throw std::out_of_range("the name's uses are not counted");
  const Nanos before = std::exchange(name.used, used.when);
  if (sorts()) move_in(state_.names_by_use(name).at(name.value.owner), used.name, before, used.when);
}

void NameApplier::operator()(const NameRemoved& removed) {
  count(removed.name, state_.names.at(removed.name), -1);
  state_.names.erase(removed.name);
  state_.sorted_names.erase(removed.name);
  count_only_on_disk(removed.name, +1);
}

void NameApplier::operator()(const CopySet& set) {
  if (state_.disks.copies.contains(set.name)) (*this)(CopyRemoved{set.name});
  count(set.name, set.entry, +1);
  state_.disks.copies.emplace(set.name, set.entry);
  if (!state_.names.contains(set.name)) count_only_on_disk(set.name, +1);
  state_.last_revision = std::max(state_.last_revision, set.entry.revision);
}

void NameApplier::operator()(const CopyUsed& used) {
  Copy& copy = state_.disks.copies.at(used.name);
  const Nanos before = std::exchange(copy.used, used.when);
  if (!copy.persistent) move_in(state_.pools[copy.pool].disk.evictable.at(copy.owner), used.name, before, used.when);
}

void NameApplier::operator()(const CopyRemoved& removed) {
  count(removed.name, state_.disks.copies.at(removed.name), -1);
  if (!state_.names.contains(removed.name)) count_only_on_disk(removed.name, -1);
  state_.disks.copies.erase(removed.name);
}

void NameApplier::operator()(const DiskVisited& visited) {
  DiskUsage& disk = state_.pools.at(visited.pool).disk;
  disk.visit = visited.visit;
  if (disk.visit != 0) disk.put_meanwhile.clear();
}

void NameApplier::operator()(const PutNoted& noted) {
  state_.pools.at(noted.pool).disk.put_meanwhile.emplace(noted.name, noted.uid);
}

void NameApplier::operator()(const ChangeBegun& begun) {
  state_.last_id = std::max(state_.last_id, begun.change);
  if (!state_.disks.changes.emplace(begun.change, begun.entry).second) throw std::out_of_range("the id is taken");
  count(begun.change, begun.entry, +1);
}

void NameApplier::operator()(const ChangeEnded& ended) {
  count(ended.change, state_.disks.changes.at(ended.change), -1);
  state_.disks.changes.erase(ended.change);
}

void NameApplier::operator()(const FetchExtended& extended) {
  ++state_.buffers.at(extended.buffer).daemon_refs;
  state_.disks.fetches[extended.revision].push_back(extended.buffer);
}

void NameApplier::operator()(const FetchEnded& ended) {
  for (const BufferId buffer : state_.disks.fetches.at(ended.revision))
    change(state_.buffers.at(buffer).daemon_refs, 1, -1);
  state_.disks.fetches.erase(ended.revision);
}

void NameApplier::count(const std::string& key, const Name& name, int sign) {
  if (name.value.parts.empty()) return;
  count(name.value, key.size(), sign, name.may_leave_memory());
  tally(name.value.owner, &UserUsage::names, 1, sign);
  if (!sorts()) return;
  if (name.expiry != kNever) list(state_.name_expiries, {name.expiry, key}, sign);
  if (name.may_leave_memory()) list(state_.names_by_use(name), name.value.owner, name.used, key, sign);
}

void NameApplier::count(const std::string& key, const Copy& copy, int sign) {
  DiskUsage& disk = state_.pools.at(copy.pool).disk;
  charge_disk(copy.pool, copy.owner, disk_size(copy.lengths), sign);
  change(disk.copies, 1, sign);
  change(disk.persistent_copies, copy.persistent, sign);
  add_to(state_.stored_bytes, copy.owner, stored_size(copy, key.size()), sign);
  if (copy.expiry != kNever) list(state_.disks.expiries, {copy.expiry, key}, sign);
  if (!copy.persistent) list(disk.evictable, copy.owner, copy.used, key, sign);
}

void NameApplier::count(ChangeId id, const Change& pending, int sign) {
  DiskUsage& disk = state_.pools.at(pending.pool).disk;
  if (pending.kind == Change::Kind::spill) list(disk.spills, id, sign);
  if (pending.kind == Change::Kind::request) list(state_.disks.requests, {pending.client, pending.request}, sign);
  for (const ChangeItem& item : pending.items) {
    list(state_.disks.changes_by_name, {item.name, id}, sign);
    if (!item.entry) continue;
    const StoredValue& value = item.entry->value;
    count(value, item.name.size(), sign);
    if (item.writes) charge_disk(pending.pool, value.owner, disk_size(lengths_of(state_, value)), sign);
    state_.last_revision = std::max(state_.last_revision, item.entry->revision);
  }
}

// A name counts against its owner's limit once, wherever it is.
void NameApplier::count_only_on_disk(const std::string& key, int sign) {
  const Copy* copy = state_.disks.copy_of(key);
  if (copy == nullptr) return;
  change(state_.disks.only_on_disk, 1, sign);
  tally(copy->owner, &UserUsage::names, 1, sign);
}

void NameApplier::charge_disk(PoolId pool, Uid uid, std::uint64_t bytes, int sign) {
  DiskUsage& disk = state_.pools[pool].disk;
  change(disk.bytes, bytes, sign);
  add_to(disk.charged, uid, bytes, sign);
}

}  // namespace tensord::broker
