#include <unordered_set>

#include "base/fail.hpp"
#include "broker/broker.hpp"

namespace tensord::broker {

Broker::Outcome Broker::serve(Call& call, const wire::SetGradient& set) {
  const GradientKey key{hold_of(call, set.hold).part.buffer, set.base};
  require(call, Right::write, state_.buffers.at(key.first).pool);
  const auto existing = state_.gradients.find(key);
  const bool replaces = existing != state_.gradients.end();
  const StoredValue replaced{replaces ? existing->second.parts : std::vector<Part>()};

  if (!set.value.holds.empty()) {
    StoredValue gradient = resolve(call, set.value);
    require(call, Right::read, gradient);
    charge(call, {.stored_bytes = stored_size(gradient, 0)});
    if (leads_to(gradient, key.first)) {
      fail(Code::invalid_argument,
           "that gradient would form a cycle: it is, or has as its own gradient, a tensor of the same buffer; use a "
           "clone");
    }
    for (const HoldId hold : set.value.holds) mark_shared(call.client, hold);
    // From a client's cache the buffer would start its next use with this gradient.
    ledgers_.at(call.client).set_flags(set.hold, shared::kWatched);
    commit(GradientSet{key, std::move(gradient)});
  } else if (replaces) {
    commit(GradientRemoved{key});
  }
  unanchored(replaced);
  return wire::Done{};
}

Broker::Outcome Broker::serve(Call& call, const wire::GetGradient& get) {
  const auto gradient = state_.gradients.find({hold_of(call, get.hold).part.buffer, get.base});
  if (gradient == state_.gradients.end()) return wire::Done{};
  return grant(call, gradient->second, true);
}

bool Broker::leads_to(const StoredValue& gradient, BufferId buffer) const {
  // What is nobody's gradient can only be the first link.
  const bool anchored = state_.buffers.at(buffer).daemon_refs > 0;
  std::unordered_set<BufferId> seen;
  std::vector<const StoredValue*> open{&gradient};
  while (!open.empty()) {
    const StoredValue* value = open.back();
    open.pop_back();
    for (const Part& part : value->parts) {
      if (part.buffer == buffer) return true;
      if (!anchored || !seen.insert(part.buffer).second) continue;
      auto next = state_.gradients.lower_bound({part.buffer, 0});
      for (; next != state_.gradients.end() && next->first.first == part.buffer; ++next) open.push_back(&next->second);
    }
  }
  return false;
}

void Broker::remove_gradients_of(BufferId buffer) {
  while (true) {
    const auto gradient = state_.gradients.lower_bound({buffer, 0});
    if (gradient == state_.gradients.end() || gradient->first.first != buffer) return;
    const StoredValue removed{gradient->second.parts};
    commit(GradientRemoved{gradient->first});
    unanchored(removed);
  }
}

}  // namespace tensord::broker
