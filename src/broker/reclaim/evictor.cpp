#include "broker/reclaim/evictor.hpp"

#include <algorithm>

namespace tensord::broker {
namespace {

// Goes through all users' evictable names, the least recently used first.
class OldestFirst {
 public:
  explicit OldestFirst(const std::map<Uid, NamesByUse>& by_owner) {
    for (const auto& [owner, names] : by_owner) rests_.push_back({owner, names.begin(), names.end()});
  }

  void keep_only(Uid owner) {
    std::erase_if(rests_, [&](const Rest& rest) { return rest.owner != owner; });
  }

  // Null after the last.
  const std::string* next() {
    if (rests_.empty()) return nullptr;
    const auto oldest =
        std::ranges::min_element(rests_, [](const Rest& a, const Rest& b) { return *a.next < *b.next; });
    const std::string* name = &oldest->next->second;
    if (++oldest->next == oldest->end) rests_.erase(oldest);
    return name;
  }

 private:
  struct Rest {
    Uid owner;
    NamesByUse::const_iterator next;
    NamesByUse::const_iterator end;
  };

  std::vector<Rest> rests_;
};

}  // namespace

Lack Evictor::lack_of(const Demand& demand, std::uint64_t room) const {
  const std::uint64_t charged = balance_of(context_.usage(demand.pool).charged, demand.uid) + demand.size;
  return {.uid = demand.uid,
          .pool = demand.pool,
          .quota = excess(charged, context_.config(demand.pool).quota.value_or(UINT64_MAX)),
          .room = room,
          .gap = demand.small ? demand.size : 0};
}

bool Evictor::evict_for_pool(const Demand& demand) {
  const bool has_gap = demand.small && context_.usage(demand.pool).gaps.find(demand.size);
  const std::uint64_t reserved = segments_.reserved_for_buffers(demand.pool) + demand.segment_size;
  return evict(lack_of(demand, has_gap ? 0 : excess(reserved, context_.config(demand.pool).capacity)));
}

bool Evictor::evict_for_system(const Demand& demand) { return evict(lack_of(demand, demand.segment_size)); }

// It spares most refusals a look at every name.
bool Evictor::is_hopeless(const Lack& lack) const {
  if (lack.quota == 0 && lack.room == 0) return false;
  const PoolUsage& usage = context_.usage(lack.pool);
  if (usage.evictable_refs == 0 || lack.quota > usage.evictable_bytes) return true;
  std::uint64_t staying = 0;
  for (const auto& [uid, bytes] : usage.charged) staying += bytes;
  staying -= usage.evictable_bytes;
  return lack.gap == 0 && lack.room > segments_.reserved_for_buffers(lack.pool) - staying;
}

bool Evictor::evict(const Lack& lack) {
  if (is_hopeless(lack)) return false;
  const State& state = context_.state();
  Shortfall shortfall(state, lack);
  OldestFirst oldest(state.evictable_names);
  std::vector<std::pair<const std::string*, std::vector<Part>>> candidates;
  std::map<BufferId, std::uint32_t> refs_lost;
  while (!shortfall.made_up()) {
    if (!shortfall.is_anyones()) oldest.keep_only(lack.uid);
    const std::string* name = oldest.next();
    if (name == nullptr) return false;
    const StoredValue& value = state.names.at(*name).value;
    std::vector<Part> parts = distinct_parts(value);
    const auto would_help = [&](const Part& part) {
      const Buffer& buffer = context_.buffer(part.buffer);
      return buffer.daemon_refs == buffer.evictable_refs && shortfall.eased_by(buffer, value.owner);
    };
    if (std::ranges::none_of(parts, would_help) || names_.is_held(parts, 0)) continue;
    for (const Part& part : parts) {
      const std::uint32_t refs = context_.buffer(part.buffer).daemon_refs;
      if (refs == 1 || ++refs_lost[part.buffer] == refs) shortfall.free(part.buffer);
    }
    candidates.emplace_back(name, std::move(parts));
  }

  const std::set<BufferId> buffers = shortfall.buffers_to_free();
  LimitEvictor::Victims victims;
  for (const auto& [name, parts] : candidates) {
    if (std::ranges::any_of(parts, [&](const Part& part) { return buffers.contains(part.buffer); }))
      victims.push_back(*name);
  }
  names_.evict(victims);
  collector_.free_unheld_buffers();
  return !victims.empty();
}

}  // namespace tensord::broker
