// Before a fork, the parent makes the child a lifeline, a ledger that lists the buffers in use, and a connection, and
// sends the daemon their other ends. It waits for no reply, so a daemon that is stopped or restarting does not stop a
// fork. Afterwards each side closes the other's descriptors.
//
// Where that fails, as when the parent is out of descriptors, the child keeps the parent's presence instead, and the
// parent never releases what the child has.

#include "session/fork.hpp"

#include <pthread.h>
#include <sys/socket.h>

#include <algorithm>
#include <tuple>

#include "base/interrupt.hpp"
#include "base/random.hpp"
#include "channel/channel_link.hpp"
#include "connection/background.hpp"
#include "connection/time_limit.hpp"
#include "session/session.hpp"
#include "wire/limits.hpp"

namespace tensord::detail {
namespace {

// It is never destroyed, because tensors may be released after static destructors have run.
struct Registry {
  // Not std::recursive_mutex, which the child could not unlock: its thread has another id.
  std::mutex mutex;
  std::vector<Session*> sessions;
  std::vector<NewLifeline*> new_lifelines;
};

thread_local unsigned exclusions = 0;

Registry& registry();

void before_fork() {
  registry().mutex.lock();
  ++exclusions;
  for (Session* session : registry().sessions) session->before_fork();
}

void after_fork_in_parent() {
  for (Session* session : registry().sessions) session->after_fork_in_parent();
  --exclusions;
  registry().mutex.unlock();
}

void after_fork_in_child() {
  ++fork_depth;
  for (NewLifeline* lifeline : std::exchange(registry().new_lifelines, {})) lifeline->close();
  for (Session* session : std::vector(registry().sessions)) session->after_fork_in_child();
  --exclusions;
  registry().mutex.unlock();
}

Registry& registry() {
  static auto* const instance = [] {
    ::pthread_atfork(before_fork, after_fork_in_parent, after_fork_in_child);
    return new Registry;
  }();
  return *instance;
}

// A fork in the middle of that initialisation would leave the child waiting for it.
[[maybe_unused]] const Registry& registered_at_load = registry();

}  // namespace

ForkExclusion::ForkExclusion() {
  if (exclusions++ == 0) registry().mutex.lock();
}

ForkExclusion::~ForkExclusion() {
  if (--exclusions == 0) registry().mutex.unlock();
}

void enrol_for_forks(Session* session) { registry().sessions.push_back(session); }
void withdraw_from_forks(Session* session) { std::erase(registry().sessions, session); }

NewLifeline::NewLifeline() {
  const ForkExclusion no_fork;
  std::tie(own_end_, daemon_end_) = wire::socket_pair();
  registry().new_lifelines.push_back(this);
}

NewLifeline::~NewLifeline() {
  const ForkExclusion no_fork;
  close();
  std::erase(registry().new_lifelines, this);
}

void NewLifeline::close() {
  own_end_.reset();
  daemon_end_.reset();
}

void Session::before_fork() noexcept {
  mutex_.lock();
  bool prepared = false;
  try {
    prepared = in_use_ == 0 || found_gone() || prepare_child();
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch)
  }
  if (!prepared) {
    for (PoolStorage* storage : inheritable()) {
      storage->mark_left_process();
      storage->set_child_needs(PoolStorage::ChildNeeds::buffer);
    }
  }
  connection_->lock_for_fork();
}

std::vector<PoolStorage*> Session::inheritable() const {
  std::vector<PoolStorage*> storages = by_slot_;
  for (const auto& link : links_) std::ranges::copy(link->borrower.without_holds(), std::back_inserter(storages));
  // CUDA does not work in the child, and its end would count as a writer's death.
  std::erase_if(storages, [](const PoolStorage* storage) {
    return storage == nullptr || storage->handles() == 0 || storage->device() != nullptr;
  });
  return storages;
}

bool Session::prepare_child() {
  std::vector<std::string> features = connection_->features();
  if (std::ranges::count(features, wire::kForkWithLoans) == 0) {
    const Uninterrupted whole;
    const TimeLimit briefly(0, kSecond);
    obtain_holds_for_fork();
  }
  auto child = std::make_unique<ChildSession>();
  const Fd file = sealed_memfd("tensord-ledger", shared::kLedgerBytes);
  child->ledger = MappedFile(file.get(), 0, shared::kLedgerBytes, MappedFile::Access::write);
  const shared::Ledger ledger(child->ledger.data());
  wire::Fork fork{random_token(), forks_ + 1};

  std::vector<PoolStorage*> borrowed;
  std::uint32_t free_slot = 0;
  for (PoolStorage* storage : inheritable()) {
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
    const shared::HoldId hold = fork.first_loan + child->borrowed.size();
    ledger.grant(hold, storage->length(), shared::kElsewhere | shared::kWatched | shared::kLent);
    ledger.entry(hold + fork.loans).length.store(storage->buffer(), std::memory_order_relaxed);
    child->borrowed.emplace_back(storage, hold);
    if (storage->child_needs() == PoolStorage::ChildNeeds::nothing)
      storage->set_child_needs(PoolStorage::ChildNeeds::loan);
  }

  MappedFile presence = make_presence(file);
  auto [lifeline, daemon_lifeline] = wire::socket_pair();
  auto [socket, daemon_socket] = wire::socket_pair();
  // The child's first release signal then tells the daemon its pid.
  const int on = 1;
  ::setsockopt(daemon_lifeline.get(), SOL_SOCKET, SO_PASSCRED, &on, sizeof on);
  Address address = connection_->address();
  address.secret = fork.secret;
  child->connection =
      std::make_shared<Connection>(std::move(address),
                                   Line::Parts{KeptFd(std::move(lifeline)), std::move(presence),
                                               std::make_shared<DaemonSocket>(std::move(socket)), std::move(features)},
                                   child->ledger);

  // Counted first, so that no other thread takes a buffer for its own from here on.
  ++forks_;
  if (!connection_->send_fork(fork, std::array{daemon_lifeline.get(), file.get(), daemon_socket.get()})) {
    --forks_;
    return false;
  }
  child_ = std::move(child);
  return true;
}

// For a storage whose last handle has gone. Returns false if it can be released as usual.
bool Session::keeps_for_child(PoolStorage& storage) noexcept {
  const bool for_good = storage.child_needs() == PoolStorage::ChildNeeds::buffer;
  storage.set_child_needs(PoolStorage::ChildNeeds::nothing);
  if (gone()) return false;
  if (for_good && storage.has_hold()) {
    forget(&storage);
    storage.set_hold(0);
    return false;
  }
  if (!for_good && !fork_in_flight()) return false;
  awaiting_fork_.push_back(&storage);
  if (for_good) {
    storage.set_child_needs(PoolStorage::ChildNeeds::buffer);
  } else if (!std::exchange(releases_in_background_, true)) {
    releases_in_background_ = finish_in_background([self = shared_from_this()] { return self->release_after_forks(); });
  }
  return true;
}

// Returns whether it is done.
bool Session::release_after_forks() noexcept {
  Lock lock(mutex_);
  if (fork_in_flight() && !found_gone()) return false;
  releases_in_background_ = false;
  const std::vector<PoolStorage*> storages = std::exchange(awaiting_fork_, {});
  lock.unlock();
  for (PoolStorage* storage : storages) release(storage);
  return true;
}

void Session::after_fork_in_parent() noexcept {
  connection_->unlock_in_parent();
  child_.reset();
  mutex_.unlock();
}

void Session::after_fork_in_child() noexcept {
  // Null if a thread of the parent was about to destroy it.
  const auto self = weak_from_this().lock();
  MappedFile parents_presence = connection_->abandon_in_child();
  const Address address = connection_->address();
  std::ignore = new (std::nothrow) std::shared_ptr(std::move(connection_));
  for (PoolStorage* storage : inheritable()) storage->set_child_needs(PoolStorage::ChildNeeds::nothing);
  if (child_) {
    ledger_ = std::move(child_->ledger);
    connection_ = std::move(child_->connection);
  } else {
    ledger_ = MappedFile::zeros(shared::kLedgerBytes);
    if (in_use_ == 0) parents_presence = {};
    connection_ = std::make_shared<Connection>(address, Line::Parts{.presence = std::move(parents_presence)}, ledger_);
    // So that its last release lets go of that presence.
    closed_ = true;
  }
  in_use_ -= std::exchange(awaiting_fork_, {}).size();
  releases_in_background_ = false;
  forks_ = 0;
  revocations_seen_ = 0;

  for (const auto& cached : cache_.remove_if([](const PoolStorage&) { return true; })) forget(cached.get());
  abandon_links_in_child();
  // A child must make no call to its parent's devices, not even to destroy a fence.
  for (auto& [storage, fence] : fenced_) std::ignore = fence.release();
  in_use_ -= std::exchange(fenced_, {}).size();
  for (PoolStorage*& storage : by_slot_) {
    if (storage != nullptr) storage->forget_control();
    if (storage == nullptr || storage->device() == nullptr) continue;
    // The child has no such hold, and may get another with the same id.
    storage->mark_left_process();
    std::exchange(storage, nullptr)->set_hold(0);
  }
  if (const std::unique_ptr<ChildSession> child = std::move(child_)) {
    for (const auto& [storage, hold] : child->borrowed) {
      storage->forget_control();
      adopt_hold(storage, hold);
    }
  }
  mappings_.forget_unused();
  connection_->signal_release();
  mutex_.forget_sleepers();
  mutex_.unlock();
}

}  // namespace tensord::detail
