#include "broker/objects/limit_evictor.hpp"

#include <algorithm>

namespace tensord::broker {

void remove_name(Context& context, Holds& holds, const std::string& name) {
  const StoredValue removed{context.state().names.at(name).value.parts};
  context.commit(NameRemoved{name});
  holds.daemon_refs_dropped(removed);
}

LimitEvictor::Victims LimitEvictor::choose(const Call& call, Addition addition, std::string_view spared) {
  const State& state = context_.state();
  const Uid uid = context_.peer_of(call.client).uid;
  const auto own = state.evictable_names.find(uid);
  Victims victims;
  if (own != state.evictable_names.end() && !limits_.memory_is_short()) {
    const UserLimits& limits = context_.settings().limits;
    const std::uint64_t names = addition.name ? excess(state.usage_of(uid).names + 1, limits.names) : 0;
    std::uint64_t bytes = excess(balance_of(state.stored_bytes, uid) + addition.stored_bytes, limits.stored_bytes);
    const auto is_enough = [&] { return victims.size() >= names && bytes == 0; };
    for (auto next = own->second.begin(); next != own->second.end() && !is_enough(); ++next) {
      const std::string& name = next->second;
      const StoredValue& value = state.names.at(name).value;
      if (name == spared || is_held(value.parts, call.client)) continue;
      victims.push_back(name);
      bytes = excess(bytes, stored_size(value, name.size()));
    }
    if (is_enough()) {
      addition = {.holds = addition.holds, .ticket = addition.ticket};
    } else {
      victims.clear();
    }
  }
  limits_.require_within_limits(call, addition);
  return victims;
}

void LimitEvictor::evict(const Victims& victims) {
  for (const std::string& name : victims) {
    const Part first = context_.state().names.at(name).value.parts.front();
    ++context_.counters().pools[context_.buffer(first.buffer).pool].evictions;
    remove_name(context_, holds_, name);
  }
}

bool LimitEvictor::is_held(const std::vector<Part>& parts, ClientId caller) {
  return std::ranges::any_of(parts, [&](const Part& part) {
    holds_.collect_releases_on(part.buffer, caller);
    return !context_.buffer(part.buffer).holds.empty();
  });
}

}  // namespace tensord::broker
