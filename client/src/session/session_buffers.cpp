// A session's buffers: adopting what the daemon grants, the cache, and releasing.

#include <algorithm>

#include "base/at_exit.hpp"
#include "channel/borrower.hpp"
#include "session/fence_watcher.hpp"
#include "session/session.hpp"
#include "wire/limits.hpp"
#include "wire/request_traits.hpp"

namespace tensord::detail {
namespace {

// The session's lock makes this the only writer.
void count(std::atomic<std::uint64_t>& counter) {
  counter.store(counter.load(std::memory_order_relaxed) + 1, std::memory_order_relaxed);
}

}  // namespace

// Drops the cache entries that the daemon has revoked, and releases what devices have finished with.
void Session::tidy(bool wait_for_fences) {
  Garbage revoked;
  std::unique_lock lock(mutex_);
  const std::uint64_t revocations = ledger().header().revocations.load(std::memory_order_acquire);
  if (std::exchange(revocations_seen_, revocations) != revocations) {
    revoked = cache_.remove_if(
        [&](const PoolStorage& storage) { return ledger().read(storage.hold()).state != shared::HoldState::cached; });
    for (const auto& storage : revoked) forget(storage.get());
  }
  if (fenced_.empty()) return;
  lock.unlock();
  wait_for_fences ? await_fences() : static_cast<void>(release_finished());
}

void Session::await_fences() noexcept {
  std::unique_lock lock(mutex_);
  auto fenced = std::exchange(fenced_, {});
  lock.unlock();
  for (auto& [storage, fence] : fenced) {
    try {
      fence->wait();
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch)
      // It has failed, or it must be looked at again later.
    }
    release_after(storage, std::move(fence));
  }
}

bool Session::release_finished() noexcept {
  std::vector<PoolStorage*> finished;
  std::unique_lock lock(mutex_);
  std::erase_if(fenced_, [&](const auto& entry) {
    return entry.second->complete() ? finished.emplace_back(entry.first) != nullptr : entry.second->failed();
  });
  const bool none_left = fenced_.empty();
  lock.unlock();
  for (PoolStorage* storage : finished) release(storage);
  return none_left;
}

std::vector<StorageRef> Session::adopt(std::span<const wire::Grant> grants, Response& response) {
  std::vector<StorageRef> storages;
  AtExit release_the_rest([&] {
    const std::lock_guard lock(mutex_);
    for (const wire::Grant& grant : grants.subspan(storages.size())) give_back(grant.hold);
    connection_->signal_release();
  });
  storages.reserve(grants.size());
  for (const wire::Grant& grant : grants) {
    StorageRef storage = take(grant, response);
    if (!storage) {
      Response opened = call(wire::Open{grant.hold});
      opened.as<wire::Opened>();
      storage = take(grant, opened);
    }
    if (!storage) fail_without_descriptors();
    storages.push_back(std::move(storage));
  }
  release_the_rest.dismiss();
  return storages;
}

// Returns nothing if the grant needs more than came with the response.
StorageRef Session::take(const wire::Grant& grant, Response& response) {
  const std::lock_guard lock(mutex_);
  auto segment = map(grant, response);
  if (!segment) return {};
  PoolStorage* storage = add_storage(grant, std::move(segment));
  ++in_use_;
  return StorageRef::adopt(storage);
}

std::shared_ptr<const MappedSegment> Session::map(const wire::Grant& grant, Response& response) {
  if (ended_) fail(Code::closed, "the client was closed");
  if (!response.descriptors.empty()) mappings_.limit_unused();
  std::vector<Fd> descriptors = std::move(response.descriptors);
  for (std::size_t index = 0; index < std::min(descriptors.size(), response.reply.attachments.size()); ++index) {
    const wire::Attachment& attachment = response.reply.attachments[index];
    mappings_.add(attachment, std::move(descriptors[index]), pools().at(attachment.pool));
  }

  return mappings_.map_cell(grant.pool, grant.cell) ? mappings_.find(grant.segment, grant.writable) : nullptr;
}

StorageRef Session::allocate(std::uint32_t pool, std::uint64_t length, Nanos timeout, bool* zeroed) {
  if (PoolStorage* cached = reuse(pool, length)) return StorageRef::adopt(cached);
  if (has_fenced()) {
    release_finished();
    if (PoolStorage* cached = reuse(pool, length)) return StorageRef::adopt(cached);
  }
  Response response = call(wire::Allocate{pool, length, timeout, spares_for(length)});
  const std::span<const wire::Grant> grants = grants_in(response.reply.result);
  if (grants.empty()) response.raise();
  if (zeroed != nullptr) *zeroed = grants.front().zeroed;
  StorageRef storage = std::move(adopt(grants.first(1), response).front());
  if (grants.size() > 1) cache_spares(grants.subspan(1));
  return storage;
}

void Session::cache_spares(std::span<const wire::Grant> spares) {
  const std::lock_guard lock(mutex_);
  for (const wire::Grant& spare : spares) {
    auto segment = mappings_.find(spare.segment, true);
    if (closed_ || cache_.full() || !segment || !mappings_.map_cell(spare.pool, spare.cell)) {
      give_back(spare.hold);
      continue;
    }
    // If it has been revoked already, its slot may be another hold's.
    if (ledger().read(spare.hold).state != shared::HoldState::cached) continue;
    PoolStorage* storage = add_storage(spare, std::move(segment));
    storage->mark_unused();
    cache_.put(storage);
  }
}

PoolStorage* Session::add_storage(const wire::Grant& grant, std::shared_ptr<const MappedSegment> segment) {
  return remember(new PoolStorage(shared_from_this(), grant, std::move(segment)));
}

PoolStorage* Session::remember(PoolStorage* storage) {
  const std::uint32_t slot = shared::slot_of(storage->hold());
  if (by_slot_.size() <= slot) by_slot_.resize(slot + 1);
  return by_slot_[slot] = storage;
}

// None, until the client has had to ask for several small buffers of one size in a row.
std::uint32_t Session::spares_for(std::uint64_t length) {
  constexpr std::uint64_t kSpareBytes = 256 * kKiB;
  constexpr std::uint32_t kRunBeforeSpares = 16;
  const std::uint64_t size = round_up(std::max<std::uint64_t>(length, 1), kAlignment);
  const std::lock_guard lock(mutex_);
  run_length_ = std::exchange(run_size_, size) == size ? std::min(run_length_ + 1, kRunBeforeSpares) : 0;
  return run_length_ < kRunBeforeSpares ? 0 : std::min<std::uint64_t>(kSpareBytes / size, wire::kMaxSpares);
}

bool Session::has_fenced() {
  const std::lock_guard lock(mutex_);
  return !fenced_.empty();
}

[[gnu::flatten]] PoolStorage* Session::reuse(std::uint32_t pool, std::uint64_t length) {
  const std::lock_guard lock(mutex_);
  const auto take_cached = [&] {
    PoolStorage* storage = cache_.take(pool, length);
    return storage == nullptr && sweep_loans() ? cache_.take(pool, length) : storage;
  };
  while (PoolStorage* storage = take_cached()) {
    if (ledger().try_reuse(storage->hold(), length)) {
      count(ledger().header().counters[pool].hits);
      ++in_use_;
      storage->begin_use(length);
      return storage;
    }
    give_back(storage->hold());
    forget(storage);
    // The caller owns the session too, so this cannot destroy it.
    delete storage;
  }
  return nullptr;
}

void Session::release_after(PoolStorage* storage, std::unique_ptr<memory::Fence> fence) noexcept {
  if (!fence || fence->complete()) return release(storage);
  // Taken first: once the storage is in the list, another thread may release it, and with it the session.
  std::shared_ptr<Session> self = shared_from_this();
  std::unique_lock lock(mutex_);
  fenced_.emplace_back(storage, std::move(fence));
  lock.unlock();
  watch_fences(std::move(self));
}

[[gnu::flatten]] void Session::release(PoolStorage* storage) noexcept {
  // Declared first, because it may be the session's last owner.
  std::unique_ptr<PoolStorage> garbage;
  const std::lock_guard lock(mutex_);
  if (storage->child_needs() != PoolStorage::ChildNeeds::nothing && keeps_for_child(*storage)) return;
  --in_use_;
  storage->loans.unused = true;
  if (storage->loans.out > 0) {
    set_aside(*storage);
  } else {
    garbage = dispose(storage);
  }
  end_if_unused();
}

bool Session::try_cache(PoolStorage& storage) noexcept {
  if (closed_ || !storage.cacheable() || cache_.full() || fork_in_flight() || !ledger().try_cache(storage.hold()))
    return false;
  count(ledger().header().counters[storage.pool()].returned);
  return true;
}

// Takes a storage that has neither a handle nor a loan out, and returns it if nothing has a use for it.
std::unique_ptr<PoolStorage> Session::dispose(PoolStorage* storage) noexcept {
  const auto still_cached = [&] {
    return !closed_ && !cache_.full() && ledger().read(storage->hold()).state == shared::HoldState::cached;
  };
  if (storage->loans.cached ? still_cached() : try_cache(*storage)) {
    cache_.put(storage);
    return nullptr;
  }
  give_back_if_unused(*storage);
  if (closed_) mappings_.forget(storage->segment_id());
  Borrower* borrower = storage->loans.borrowed.borrower;
  return borrower != nullptr ? borrower->finish(storage) : std::unique_ptr<PoolStorage>(storage);
}

[[gnu::noinline]] void Session::give_back(shared::HoldId hold) noexcept {
  // The daemon could see the ledger before the Fork that gives the child this hold. It cannot see a message before it.
  if (fork_in_flight() && connection_->notify(wire::Release{{hold}})) return;
  if (ledger().release(hold)) connection_->signal_release();
}

// The slot of a revoked hold may already be another's.
void Session::forget(const PoolStorage* storage) noexcept {
  PoolStorage*& entry = by_slot_[shared::slot_of(storage->hold())];
  if (entry == storage) entry = nullptr;
}

Control Session::control_of(const PoolStorage& storage) {
  const std::atomic<std::uint32_t>& token = ledger().header().lock_token;
  const std::lock_guard lock(mutex_);
  return {&mappings_.cell(storage.pool(), storage.cell_index()),
          static_cast<shared::LockToken>(mappings_.can_lock(storage.pool()) ? token.load() : 0)};
}

bool Session::may_be_held_elsewhere(const PoolStorage& storage) const {
  if (fork_in_flight() || connection_->in_doubt() || storage.child_needs() == PoolStorage::ChildNeeds::buffer)
    return true;
  const shared::HoldWord word = ledger().read(storage.hold());
  return word.state != shared::HoldState::in_use || word.has(shared::kElsewhere);
}

std::uint64_t Session::handles_on(const std::vector<std::uint64_t>& holds) {
  const std::lock_guard lock(mutex_);
  std::uint64_t handles = 0;
  for (const shared::HoldId hold : holds) {
    const PoolStorage* storage = shared::slot_of(hold) < by_slot_.size() ? by_slot_[shared::slot_of(hold)] : nullptr;
    // One that is still on its way to another thread is about to have a handle.
    handles += storage != nullptr && storage->hold() == hold ? storage->handles() : 1;
  }
  return handles;
}

}  // namespace tensord::detail
