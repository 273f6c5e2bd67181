#include "broker/restart/catalogues.hpp"

#include <algorithm>

namespace tensord::broker {

void Catalogues::forget(PoolId pool) {
  const State& state = context_.state();
  if (context_.usage(pool).disk.visit != 0) context_.commit(DiskVisited{pool, 0});
  for (auto next = state.disks.copies.begin(); context_.usage(pool).disk.copies != 0;) {
    const auto& [key, copy] = *next++;
    if (copy.pool != pool) continue;
    if (const auto name = state.names.find(key); name != state.names.end() && name->second.persistent)
      set_persistent(key, name->second, false);
    context_.commit(CopyRemoved{key});
  }
}

void Catalogues::add(PoolId pool, std::vector<CopySet> found) {
  std::vector<ChangeItem> outdated;
  for (CopySet& copy : found) {
    copy.entry.pool = pool;
    if (adopt(copy)) {
      if (context_.waits().size() != 0) context_.waits().wake(topic_of_name(copy.name));
      context_.commit(std::move(copy));
    } else {
      outdated.push_back({.name = std::move(copy.name), .erases = copy.entry.revision});
    }
  }
  copies_.erase(pool, std::move(outdated));
}

bool Catalogues::adopt(CopySet& found) {
  const State& state = context_.state();
  const auto name = state.names.find(found.name);
  const Copy* other = state.disks.copy_of(found.name);
  const auto& noted = context_.usage(found.entry.pool).disk.put_meanwhile;
  if (const std::vector<Uid> putters = values_under(noted, found.name); !putters.empty()) {
    const auto had_right = [&](Uid uid) { return access_.may_replace(uid, found.name, found.entry.owner); };
    if (!found.entry.persistent || std::ranges::any_of(putters, had_right)) return false;
    if (name != state.names.end()) remove_from_memory(context_, holds_, found.name);
    if (other != nullptr) copies_.drop({found.name});
    return true;
  }
  if (name != state.names.end()) {
    const bool is_same = name->second.revision == found.entry.revision && other == nullptr &&
                         copies_.pool_of(name->second.value) == found.entry.pool;
    if (is_same && found.entry.persistent) set_persistent(found.name, name->second, true);
    return is_same;
  }
  const bool may_have_been_put = !noted.empty() && noted.begin()->first.empty();
  if (may_have_been_put && !found.entry.persistent) return false;
  if (other != nullptr && other->revision >= found.entry.revision) return false;
  if (other != nullptr) copies_.drop({found.name});
  return true;
}

void Catalogues::set_persistent(const std::string& key, Name name, bool persistent) {
  name.persistent = persistent;
  name.evictable = false;
  name.used = persistent ? context_.now() : 0;
  context_.commit(NameSet{key, std::move(name)});
}

}  // namespace tensord::broker
