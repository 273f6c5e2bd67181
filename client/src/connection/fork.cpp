// Before a fork, the parent makes the child a lifeline, a ledger that lists the buffers in use, and a connection, and
// sends the daemon their other ends. Unless it has tensors on loan from a channel, it waits for no reply, so a daemon
// that is stopped or restarting does not stop a fork. Afterwards each side closes the other's descriptors.

#include "connection/fork.hpp"

#include <pthread.h>
#include <sys/socket.h>

#include <algorithm>
#include <tuple>

#include "base/interrupt.hpp"
#include "base/random.hpp"
#include "connection/session.hpp"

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
  try {
    if (in_use_ > 0 && !lost()) prepare_inheritance();
  } catch (const Error&) {
    // Out of descriptors. The child's tensors are then valid only as long as the parent holds them.
  }
  connection_->lock_for_fork();
}

void Session::prepare_inheritance() {
  try {
    const Uninterrupted whole;
    obtain_holds_for_fork();
  } catch (const Error&) {
    // At a limit. The child still inherits all that has a hold.
  }
  const Fd file = sealed_memfd("tensord-ledger", shared::kLedgerBytes);
  MappedFile mapped(file.get(), 0, shared::kLedgerBytes, MappedFile::Access::write);
  for (PoolStorage* storage : by_slot_) {
    // CUDA does not work in the child, and its end would count as a writer's death.
    if (storage == nullptr || storage->handles() == 0 || storage->gpu() != nullptr) continue;
    storage->mark_left_process();
    shared::Ledger(mapped.data()).grant(storage->hold(), storage->length(), shared::kElsewhere | shared::kWatched);
  }
  auto [lifeline, daemon_lifeline] = wire::socket_pair();
  auto [socket, daemon_socket] = wire::socket_pair();
  // The child's first nudge then tells the daemon its pid.
  const int on = 1;
  ::setsockopt(daemon_lifeline.get(), SOL_SOCKET, SO_PASSCRED, &on, sizeof on);

  Connection::Address address = connection_->address();
  address.secret = random_token();
  // Counted first, so that no other thread takes a buffer for its own from here on.
  const wire::Fork fork{address.secret, ++forks_};
  if (!connection_->notify(fork, std::array{daemon_lifeline.get(), file.get(), daemon_socket.get()})) return;
  inheritance_ = std::make_unique<Inheritance>();
  inheritance_->ledger = std::move(mapped);
  inheritance_->connection = std::make_unique<Connection>(
      address, std::move(lifeline), std::make_shared<Link>(std::move(socket)), inheritance_->ledger);
}

void Session::after_fork_in_parent() noexcept {
  connection_->unlock_in_parent();
  inheritance_.reset();
  mutex_.unlock();
}

void Session::after_fork_in_child() noexcept {
  // Null if a thread of the parent was about to destroy it.
  const auto self = weak_from_this().lock();
  connection_->abandon_in_child();
  const Connection::Address address = connection_->address();
  std::ignore = connection_.release();
  ledger_ = inheritance_ ? std::move(inheritance_->ledger) : MappedFile::zeros(shared::kLedgerBytes);
  connection_ = inheritance_ ? std::move(inheritance_->connection)
                             : std::make_unique<Connection>(address, Fd(), nullptr, ledger_);
  inheritance_.reset();
  forks_ = 0;
  revocations_seen_ = 0;

  for (const auto& cached : cache_.remove_if([](const PoolStorage&) { return true; })) forget(cached.get());
  abandon_links_in_child();
  // A child must make no call to its parent's devices, not even to destroy a fence.
  for (auto& [storage, fence] : fenced_) std::ignore = fence.release();
  in_use_ -= std::exchange(fenced_, {}).size();
  for (PoolStorage*& storage : by_slot_) {
    if (storage != nullptr) storage->forget_control();
    if (storage == nullptr || storage->gpu() == nullptr) continue;
    // The child has no such hold, and may get another with the same id.
    storage->mark_left_process();
    std::exchange(storage, nullptr)->set_hold(0);
  }
  mappings_.forget_unused();
  connection_->nudge();
  mutex_.forget_sleepers();
  mutex_.unlock();
}

}  // namespace tensord::detail
