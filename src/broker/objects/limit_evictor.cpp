#include "broker/objects/limit_evictor.hpp"

#include <algorithm>

#include "broker/state/oldest_first.hpp"

namespace tensord::broker {

LimitEvictor::Victims LimitEvictor::choose(const Call& call, Addition addition, std::string_view spared) {
  const State& state = context_.state();
  const UserLimits& limits = context_.settings().limits;
  const std::uint64_t names = addition.name ? excess(state.usage_of(call.uid).names + 1, limits.names) : 0;
  const std::uint64_t bytes =
      excess(balance_of(state.stored_bytes, call.uid) + addition.stored_bytes, limits.stored_bytes);
  Victims victims;
  if ((names != 0 || bytes != 0) && !limits_.memory_is_short() &&
      choose_enough(call.client, names, bytes, spared, victims)) {
    addition = {.holds = addition.holds, .ticket = addition.ticket};
  } else {
    victims.clear();
  }
  limits_.require_within_limits(call, addition);
  return victims;
}

bool LimitEvictor::choose_enough(ClientId caller, std::uint64_t names, std::uint64_t bytes, std::string_view spared,
                                 Victims& victims) {
  const State& state = context_.state();
  const auto is_enough = [&] { return victims.size() >= names && bytes == 0; };
  for (const bool in_memory : {false, true}) {
    OldestFirst oldest;
    if (in_memory) oldest.add(state.evictable_names);
    for (PoolId pool = 0; !in_memory && pool < context_.pool_count(); ++pool)
      oldest.add(context_.usage(pool).disk.evictable);
    oldest.keep_only(context_.peer_of(caller).uid);
    for (const OldestFirst::Use* use = oldest.next(); use != nullptr && !is_enough(); use = oldest.next()) {
      const std::string& key = use->second;
      const auto name = state.names.find(key);
      if (key == spared || (name != state.names.end()) != in_memory || disks_.is_changing(key)) continue;
      if (in_memory && is_held(name->second.value.parts, caller)) continue;
      victims.push_back(key);
      if (in_memory) bytes = excess(bytes, stored_size(name->second.value, key.size()));
      if (const Copy* copy = state.disks.copy_of(key)) bytes = excess(bytes, stored_size(*copy, key.size()));
    }
  }
  return is_enough();
}

void LimitEvictor::evict(const Victims& victims) {
  if (victims.empty()) return;
  const State& state = context_.state();
  Victims on_disk;
  for (const std::string& key : victims) {
    if (state.disks.copy_of(key) != nullptr) on_disk.push_back(key);
    const auto name = state.names.find(key);
    if (name == state.names.end()) continue;
    ++context_.counters().pools[copies_.pool_of(name->second.value)].evictions;
    remove_from_memory(context_, holds_, key);
  }
  copies_.drop(on_disk);
}

bool LimitEvictor::is_held(const std::vector<Part>& parts, ClientId caller) {
  return std::ranges::any_of(parts, [&](const Part& part) {
    holds_.collect_releases_on(part.buffer, caller);
    return !context_.buffer(part.buffer).holds.empty();
  });
}

}  // namespace tensord::broker
