#include "broker/clients/inheritance.hpp"

namespace tensord::broker {

void Inheritance::begin(ClientId parent, ClientId child) {
  if (!copy_some(parent, child)) context_.commit(ForkBegun{child, parent});
}

void Inheritance::step(ClientId child) {
  if (copy_some(context_.state().forks.at(child), child)) context_.commit(ForkFinished{child});
}

bool Inheritance::copy_some(ClientId parent, ClientId child) {
  const std::vector<Hold>& holds = context_.client(parent).holds;
  const std::vector<Hold>& own = context_.client(child).holds;
  const shared::Ledger ledger = context_.ledger(child);
  std::size_t& slot = next_slots_[child];
  for (const std::size_t end = std::min(slot + kHoldsAtOnce, holds.size()); slot < end; ++slot) {
    const HoldId id = holds[slot].id;
    const bool is_taken = slot < own.size() && own[slot].id != 0;
    if (!holds[slot].live() || is_taken || ledger.read(id).state == shared::HoldState::gone) continue;
    holds_.mark_shared(parent, id);
    context_.ledger(parent).set_flags(id, shared::kWatched);
    const shared::HoldWord seen = ledger.set_flags(id, shared::kElsewhere | shared::kWatched);
    // Marking a lent hold freezes it, so its part is read only now.
    holds_.add(child, id, holds[slot].part);
    // The child runs already, and its ring may have been emptied before it had the hold.
    if (seen.state == shared::HoldState::released) holds_.revoke(child, id, ledger.read(id));
  }
  if (slot < holds.size()) return false;
  next_slots_.erase(child);
  holds_.collect_releases(child);
  return true;
}

ClientId Inheritance::unfinished_with(ClientId client) const {
  for (const auto& [child, parent] : context_.state().forks) {
    if (client == child || client == parent) return child;
  }
  return 0;
}

void Inheritance::finish_unfinished_with(ClientId client) {
  while (const ClientId child = unfinished_with(client)) step(child);
}

}  // namespace tensord::broker
