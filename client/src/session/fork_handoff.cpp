#include "session/fork_handoff.hpp"

#include <sys/socket.h>

#include <algorithm>
#include <tuple>

#include "base/interrupt.hpp"
#include "base/random.hpp"
#include "channel/channel_link.hpp"
#include "connection/connection.hpp"
#include "connection/time_limit.hpp"
#include "threads/background.hpp"
#include "wire/limits.hpp"

namespace tensord::detail {
namespace {

// A device's driver does not work in the child, and the child's end would count as a writer's death.
bool stays_with_parent(const PoolStorage& storage) { return storage.device() != nullptr; }

}  // namespace

void ForkHandoff::prepare(Lock lock) noexcept {
  assert(!child_);
  bool prepared = false;
  try {
    prepared = !buffers_.any_in_use(lock) || connection_->found_gone() || prepare_child(lock);
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch)
  }
  if (!prepared) {
    for (PoolStorage* storage : inheritable(lock)) {
      storage->mark_left_process();
      storage->set_child_needs(lock, PoolStorage::ChildNeeds::buffer);
    }
  }
  connection_lock_ = connection_->lock_for_fork();
  lock_ = std::move(lock);
}

std::vector<PoolStorage*> ForkHandoff::inheritable(Locked lock) const {
  std::vector<PoolStorage*> storages = holds_.storages(lock);
  for (const auto& link : channels_.links(lock))
    std::ranges::copy(link->borrower.without_holds(lock), std::back_inserter(storages));
  std::erase_if(storages,
                [](const PoolStorage* storage) { return storage->handles() == 0 || stays_with_parent(*storage); });
  return storages;
}

// For a daemon that cannot give them to the child itself. The session stays locked, so that no thread receives another
// message meanwhile.
void ForkHandoff::obtain_holds_for_loans(Locked lock) {
  const Uninterrupted whole;
  const TimeLimit briefly(0, kSecond);
  for (const auto& link : channels_.links(lock)) {
    std::vector<PoolStorage*> storages = link->borrower.without_holds(lock);
    std::erase_if(storages, [&](const PoolStorage* storage) {
      return storage->loans(lock).unused || stays_with_parent(*storage);
    });
    for (wire::Borrow& request : link->borrower.requests_for_holds(storages)) {
      Response response = connection_->call(std::move(request));
      for (const std::uint64_t segment : response.reply.retired) {
        mappings_(lock).forget(segment);
        channels_.forget_segment(lock, segment);
      }
      link->borrower.adopt_holds(lock, response.as<wire::Grants>().grants);
    }
  }
}

bool ForkHandoff::prepare_child(Locked lock) {
  std::vector<std::string> features = connection_->features();
  if (std::ranges::count(features, wire::kForkWithLoans) == 0) obtain_holds_for_loans(lock);
  const Fd file = sealed_memfd("tensord-ledger", shared::kLedgerBytes);
  ChildSession child{.ledger = MappedFile(file.get(), 0, shared::kLedgerBytes, MappedFile::Access::write)};
  wire::Fork fork{random_token(), holds_.forks(lock) + 1};
  if (!fill_ledger(lock, child, fork)) return false;

  MappedFile presence = make_presence(file);
  auto [lifeline, daemon_lifeline] = wire::socket_pair();
  auto [socket, daemon_socket] = wire::socket_pair();
  // The child's first release signal then tells the daemon its pid.
  const int on = 1;
  ::setsockopt(daemon_lifeline.get(), SOL_SOCKET, SO_PASSCRED, &on, sizeof on);
  Address address = connection_->address();
  address.secret = fork.secret;
  child.connection =
      std::make_shared<Connection>(std::move(address),
                                   Line::Parts{KeptFd(std::move(lifeline)), std::move(presence),
                                               std::make_shared<DaemonSocket>(std::move(socket)), std::move(features)},
                                   child.ledger);

  // Counted first, so that no other thread takes a buffer for its own from here on.
  const std::uint64_t forks = holds_.forks(lock);
  holds_.set_forks(lock, forks + 1);
  if (!connection_->send_fork(fork, std::array{daemon_lifeline.get(), file.get(), daemon_socket.get()})) {
    holds_.set_forks(lock, forks);
    return false;
  }
  child_ = std::move(child);
  return true;
}

// The child's holds have the ids of the parent's, and new ones follow for the loans. Returns false if they do not fit.
bool ForkHandoff::fill_ledger(Locked lock, ChildSession& child, wire::Fork& fork) {
  const shared::Ledger ledger(child.ledger.data());
  std::vector<PoolStorage*> borrowed;
  std::uint32_t free_slot = 0;
  for (PoolStorage* storage : inheritable(lock)) {
    storage->mark_left_process();
    if (!storage->has_hold()) {
      borrowed.push_back(storage);
      continue;
    }
    ledger.grant(storage->hold(), storage->length(), shared::kElsewhere | shared::kWatched);
    free_slot = std::max(free_slot, shared::slot_of(storage->hold()) + 1);
  }
  if (free_slot + 2 * borrowed.size() > shared::kSlots) return false;
  if (!borrowed.empty()) {
    // A generation that none of the parent's holds in these slots has, and that is far from running over.
    fork.first_loan =
        (std::hash<std::string>()(fork.secret) >> 2 | std::uint64_t{1} << 62) / shared::kSlots * shared::kSlots +
        free_slot;
    fork.loans = borrowed.size();
  }
  for (PoolStorage* storage : borrowed) {
    const shared::HoldId hold = fork.first_loan + child.borrowed.size();
    ledger.grant(hold, storage->length(), shared::kElsewhere | shared::kWatched | shared::kLent);
    ledger.entry(hold + fork.loans).length.store(storage->buffer(), std::memory_order_relaxed);
    child.borrowed.emplace_back(storage, hold);
    if (storage->child_needs() == PoolStorage::ChildNeeds::nothing)
      storage->set_child_needs(lock, PoolStorage::ChildNeeds::loan);
  }
  return true;
}

void ForkHandoff::finish_in_parent() noexcept {
  const Lock lock = std::move(lock_);
  connection_lock_ = {};
  child_.reset();
}

void ForkHandoff::finish_in_child() noexcept {
  const Lock lock = std::move(lock_);
  std::optional<ChildSession> child = std::exchange(child_, {});
  switch_connection(lock, child);
  for (PoolStorage* storage : inheritable(lock)) storage->set_child_needs(lock, PoolStorage::ChildNeeds::nothing);

  retries_in_background_ = false;
  const std::size_t pending = std::exchange(kept_, {}).size() + fenced_(lock).abandon_in_child();
  buffers_.restart_in_child(lock, pending, child.has_value());
  channels_.abandon_in_child(lock);
  for (PoolStorage* storage : holds_.storages(lock)) {
    if (const PoolStorage::Loans& loans = storage->loans(lock); loans.unused && loans.out > 0) {
      // Only the parent's links know of it.
      holds_.forget(lock, *storage);
      continue;
    }
    storage->loans(lock) = {};
    storage->forget_control(lock);
    if (!stays_with_parent(*storage)) continue;
    // The child has no such hold, and may get another with the same id.
    storage->mark_left_process();
    holds_.disown(lock, *storage);
  }
  if (child) {
    for (const auto& [storage, hold] : child->borrowed) {
      storage->forget_control(lock);
      holds_.adopt(lock, storage, hold);
    }
  }
  mappings_(lock).forget_unused();
  connection_->signal_release();
}

void ForkHandoff::switch_connection(Locked lock, std::optional<ChildSession>& child) noexcept {
  MappedFile parents_presence = connection_->abandon_in_child(std::exchange(connection_lock_, {}));
  const Address address = connection_->address();
  std::ignore = new (std::nothrow) std::shared_ptr(std::move(connection_));
  if (child) {
    holds_.switch_ledger_in_child(lock, std::move(child->ledger));
    connection_ = std::move(child->connection);
    return;
  }
  MappedFile ledger = MappedFile::zeros(shared::kLedgerBytes);
  if (!buffers_.any_in_use(lock)) parents_presence = {};
  connection_ = std::make_shared<Connection>(address, Line::Parts{.presence = std::move(parents_presence)}, ledger);
  holds_.switch_ledger_in_child(lock, std::move(ledger));
}

bool ForkHandoff::keep_for_child(Locked lock, PoolStorage& storage, std::function<bool()> retry) noexcept {
  const bool for_good = storage.child_needs() == PoolStorage::ChildNeeds::buffer;
  storage.set_child_needs(lock, PoolStorage::ChildNeeds::nothing);
  if (connection_->gone()) return false;
  if (for_good && storage.has_hold()) {
    holds_.disown(lock, storage);
    return false;
  }
  if (!for_good && !holds_.fork_in_flight()) return false;
  kept_.push_back(&storage);
  if (for_good) {
    storage.set_child_needs(lock, PoolStorage::ChildNeeds::buffer);
  } else if (!retries_in_background_) {
    retries_in_background_ = finish_in_background(std::move(retry));
  }
  return true;
}

std::optional<std::vector<PoolStorage*>> ForkHandoff::take_kept(Locked /*lock*/) noexcept {
  if (holds_.fork_in_flight() && !connection_->found_gone()) return std::nullopt;
  retries_in_background_ = false;
  return std::exchange(kept_, {});
}

}  // namespace tensord::detail
