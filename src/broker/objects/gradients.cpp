#include "broker/objects/gradients.hpp"

#include <unordered_set>

#include "base/fail.hpp"

namespace tensord::broker {

Outcome Gradients::serve(Call& call, const wire::SetGradient& set) {
  const GradientKey key{holds_.hold_of(call, set.hold).part.buffer, set.base};
  access_.require(call, Right::write, context_.buffer(key.first).pool);
  const auto existing = context_.state().gradients.find(key);
  const bool replaces = existing != context_.state().gradients.end();
  if (set.value.holds.empty()) {
    if (replaces) remove(key);
    return wire::Done{};
  }

  StoredValue gradient = values_.resolve(call, set.value);
  access_.require(call, Right::read, gradient);
  limit_evictor_.make_room(call, {.stored_bytes = stored_size(gradient, 0)});
  if (leads_to(gradient, key.first)) {
    fail(Code::invalid_argument,
         "that gradient would form a cycle: it is, or has as its own gradient, a tensor of the same buffer; use a "
         "clone");
  }
  values_.mark_shared(call, set.value);
  // From a client's cache the buffer would start its next use with this gradient.
  context_.ledger(call.client).set_flags(set.hold, shared::kWatched);
  const StoredValue replaced{replaces ? existing->second.parts : std::vector<Part>()};
  context_.commit(GradientSet{key, std::move(gradient)});
  holds_.daemon_refs_dropped(replaced);
  return wire::Done{};
}

Outcome Gradients::serve(Call& call, const wire::GetGradient& get) {
  const auto& gradients = context_.state().gradients;
  const auto gradient = gradients.find({holds_.hold_of(call, get.hold).part.buffer, get.base});
  if (gradient == gradients.end()) return wire::Done{};
  return values_.grant(call, gradient->second, true);
}

bool Gradients::leads_to(const StoredValue& gradient, BufferId buffer) const {
  const auto& gradients = context_.state().gradients;
  // A buffer without a daemon reference is nobody's gradient, so no longer chain can lead to it.
  const bool may_be_a_gradient = context_.buffer(buffer).daemon_refs > 0;
  std::unordered_set<BufferId> seen;
  std::vector<const StoredValue*> open{&gradient};
  while (!open.empty()) {
    const StoredValue* value = open.back();
    open.pop_back();
    for (const Part& part : value->parts) {
      if (part.buffer == buffer) return true;
      if (!may_be_a_gradient || !seen.insert(part.buffer).second) continue;
      auto next = gradients.lower_bound({part.buffer, 0});
      for (; next != gradients.end() && next->first.first == part.buffer; ++next) open.push_back(&next->second);
    }
  }
  return false;
}

void Gradients::remove(GradientKey key) {
  const StoredValue removed{context_.state().gradients.at(key).parts};
  context_.commit(GradientRemoved{key});
  holds_.daemon_refs_dropped(removed);
}

void Gradients::remove_all_of(BufferId buffer) {
  const auto& gradients = context_.state().gradients;
  while (true) {
    const auto gradient = gradients.lower_bound({buffer, 0});
    if (gradient == gradients.end() || gradient->first.first != buffer) return;
    remove(gradient->first);
  }
}

}  // namespace tensord::broker
