#include "session/hold_table.hpp"

#include "connection/connection.hpp"

namespace tensord::detail {

bool HoldTable::may_be_held_elsewhere(const PoolStorage& storage) const {
  return fork_in_flight() || connection_->in_doubt() || storage.child_needs() == PoolStorage::ChildNeeds::buffer ||
         !ledger().is(storage.hold(), shared::HoldState::in_use, shared::kElsewhere);
}

void HoldTable::remember(Locked lock, PoolStorage& storage) {
  const std::uint32_t slot = shared::slot_of(storage.hold());
  if (by_slot_(lock).size() <= slot) by_slot_(lock).resize(slot + 1);
  by_slot_(lock)[slot] = &storage;
}

// The slot of a revoked hold may already be another's.
void HoldTable::forget(Locked lock, const PoolStorage& storage) noexcept {
  assert(shared::slot_of(storage.hold()) < by_slot_(lock).size());
  PoolStorage*& entry = by_slot_(lock)[shared::slot_of(storage.hold())];
  if (entry == &storage) entry = nullptr;
}

void HoldTable::adopt(Locked lock, PoolStorage* storage, shared::HoldId hold) noexcept {
  if (storage == nullptr) return give_back(lock, hold);
  assert(!storage->has_hold());
  storage->set_hold(lock, hold);
  remember(lock, *storage);
}

void HoldTable::disown(Locked lock, PoolStorage& storage) noexcept {
  forget(lock, storage);
  storage.set_hold(lock, 0);
}

void HoldTable::give_back(Locked /*lock*/, shared::HoldId hold) noexcept {
  // The daemon could see the ledger before the Fork that gives the child this hold. It cannot see a message before it.
  if (fork_in_flight() && connection_->notify(wire::Release{{hold}})) return;
  if (ledger().release(hold)) connection_->signal_release();
}

void HoldTable::give_back_if_unused(Locked lock, PoolStorage& storage) noexcept {
  if (!storage.has_hold() || !storage.loans(lock).unused) return;
  give_back(lock, storage.hold());
  disown(lock, storage);
}

void HoldTable::freeze_to_lend(Locked lock, PoolStorage& storage) const noexcept {
  if (storage.writable()) storage.freeze_alone(lock);
  if (const shared::HoldId hold = storage.hold(); hold != 0) ledger().set_flags(hold, shared::kLent);
}

bool HoldTable::try_reclaim(Locked /*lock*/, const PoolStorage& storage) const {
  return !fork_in_flight() && !connection_->in_doubt() && ledger().try_reclaim(storage.hold());
}

std::vector<PoolStorage*> HoldTable::storages(Locked lock) const {
  std::vector<PoolStorage*> storages = by_slot_(lock);
  std::erase(storages, nullptr);
  return storages;
}

std::uint64_t HoldTable::handles_on(Locked lock, const std::vector<shared::HoldId>& holds) const {
  const std::vector<PoolStorage*>& by_slot = by_slot_(lock);
  std::uint64_t handles = 0;
  for (const shared::HoldId hold : holds) {
    const PoolStorage* storage = shared::slot_of(hold) < by_slot.size() ? by_slot[shared::slot_of(hold)] : nullptr;
    // One that is still on its way to another thread is about to have a handle.
    handles += storage != nullptr && storage->hold() == hold ? storage->handles() : 1;
  }
  return handles;
}

void HoldTable::switch_ledger_in_child(Locked /*lock*/, MappedFile ledger) noexcept {
  ledger_ = std::move(ledger);
  forks_ = 0;
}

}  // namespace tensord::detail
