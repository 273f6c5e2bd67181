#include "session/session.hpp"

#include <algorithm>

#include "base/at_exit.hpp"
#include "base/random.hpp"
#include "channel/end.hpp"
#include "connection/locate.hpp"
#include "connection/new_lifeline.hpp"
#include "devices/device_choice.hpp"
#include "memory/mappers.hpp"
#include "session/fence_watcher.hpp"
#include "wire/limits.hpp"
#include "wire/request_traits.hpp"

namespace tensord::detail {

void fail_without_descriptors() {
  fail(Code::out_of_memory, "cannot receive a descriptor: this process or the daemon is out of them; raise ulimit -n");
}

std::shared_ptr<Session> Session::open(const ConnectOptions& options) {
  std::shared_ptr<Session> session;
  const Nanos spin = std::min(from_seconds(options.spin.count()), 10 * kMillisecond);
  reach_daemon(options.socket, from_seconds(options.timeout.count()),
               [&](Fd socket, const std::string& path, Nanos deadline) {
                 const std::string secret = random_token();
                 const Fd ledger = sealed_memfd("tensord-ledger", shared::kLedgerBytes);
                 MappedFile mapped(ledger.get(), 0, shared::kLedgerBytes, MappedFile::Access::write);
                 auto daemon = std::make_shared<DaemonSocket>(std::move(socket));
                 NewLifeline lifeline;
                 const std::array descriptors{lifeline.daemon_end(), ledger.get()};
                 wire::Welcome welcome = greet(*daemon, secret, descriptors, deadline);

                 const ForkExclusion no_fork;
                 auto connection =
                     std::make_shared<Connection>(Address{path, secret, spin},
                                                  Line::Parts{KeptFd(lifeline.take(no_fork)), make_presence(ledger),
                                                              std::move(daemon), std::move(welcome.features)},
                                                  mapped);
                 session.reset(new Session(std::move(connection), std::move(mapped), std::move(welcome.pools)));
                 session->start_listening(no_fork);
               });
  return session;
}

Session::Session(std::shared_ptr<Connection> connection, MappedFile ledger, std::vector<wire::Pool> pools)
    : connection_(std::move(connection)), pools_(std::move(pools)), holds_(std::move(ledger), connection_) {}

Session::~Session() {
  const ForkExclusion no_fork;
  stop_listening(no_fork);
  retirements_.stop(holds_.ledger().header().retirements);
  connection_->hang_up();
}

void Session::close() noexcept {
  const auto self = shared_from_this();
  const std::vector<std::weak_ptr<End>> ends = channels_.take_ends(lock());
  for (const std::weak_ptr<End>& weak : ends) {
    if (const auto end = weak.lock()) end->close();
  }
  connection_->abort_calls();
  tidy();
  await_fences();
  const Garbage cached = buffers_.close(lock());
}

void Session::after_fork_in_child() noexcept {
  // Null if a thread of the parent was about to destroy it.
  const auto self = weak_from_this().lock();
  mutex_.forget_sleepers();
  retirements_.forget_thread();
  handoff_.finish_in_child();
}

Response Session::call(wire::Call call, std::span<const int> descriptors) {
  tidy();
  Response response = connection_->call(std::move(call), descriptors);
  follow_restart();
  const auto of_unknown_pool = [this](const wire::Attachment& attachment) {
    return attachment.pool >= pools().size() || lacks_device(pools()[attachment.pool]);
  };
  if (std::ranges::any_of(response.reply.attachments, of_unknown_pool)) {
    ask_for_welcome();
  }
  if (!response.reply.retired.empty()) {
    const Lock lock(mutex_);
    for (const std::uint64_t segment : response.reply.retired) {
      mappings_(lock).forget(segment);
      channels_.forget_segment(lock, segment);
    }
  }
  return response;
}

// A child that was forked while the pools changed has its parent's list, and only a Welcome brings another.
void Session::ask_for_welcome() {
  connection_->break_socket();
  connection_->call(wire::GetStatus{});
  follow_restart();
}

void Session::await_pools() {
  const std::vector<wire::PoolRecord> listed = ask<wire::Pools>(wire::ListPools{}).pools;
  const auto is_news = [this](const wire::PoolRecord& record) {
    const auto known = std::ranges::find(pools(), record.name, &wire::Pool::name);
    return known == pools().end() || (lacks_device(*known) && record.capacity_bytes != 0);
  };
  if (std::ranges::any_of(listed, is_news)) ask_for_welcome();
}

void Session::map_devices(Response& response) {
  const std::vector<wire::Attachment>& attachments = response.reply.attachments;
  for (std::size_t index = 0; index < std::min(response.descriptors.size(), attachments.size()); ++index) {
    const wire::Attachment& attachment = attachments[index];
    if (attachment.keeps_memory) retirements_.start(shared_from_this());
    const wire::Pool& pool = pools().at(attachment.pool);
    if (attachment.segment == 0 || memory::devices_for(static_cast<Memory>(pool.memory)) == nullptr) continue;
    response.mapped.resize(attachments.size());
    response.mapped[index] = map_segment(attachment, std::move(response.descriptors[index]), pool);
  }
}

// Drops the cache entries that the daemon has revoked, and releases what devices have finished with.
void Session::tidy() {
  Garbage revoked;
  Lock lock(mutex_);
  revoked = cache_.remove_revoked(lock);
  if (fenced_(lock).empty()) return;
  lock.unlock();
  release_finished();
}

void Session::follow_restart() {
  if (!connection_->has_resumed()) return;
  const Lock lock(mutex_);
  if (auto pools = connection_->take_resumption()) pools_.replace(lock, std::move(*pools));
  // The daemon no longer knows of these, and so would not say when they are retired.
  mappings_(lock).forget_unused();
}

bool Session::outdates(const std::vector<wire::Pool>& seen, const Error& failure) {
  if (connection_->found_lost()) return true;
  // The library refuses a pool that it does not know without asking.
  if (failure.code() == Code::not_found || failure.code() == Code::unsupported) call(wire::GetStatus{});
  return &seen != &pools();
}

std::vector<StorageRef> Session::adopt(std::span<const wire::Grant> grants, Response& response) {
  std::vector<StorageRef> storages;
  AtExit release_the_rest([&] {
    const Lock lock(mutex_);
    for (const wire::Grant& grant : grants.subspan(storages.size())) holds_.give_back(lock, grant.hold);
    connection_->signal_release();
  });
  storages.reserve(grants.size());
  map_devices(response);
  for (const wire::Grant& grant : grants) {
    PoolStorage* storage = buffers_.take(lock(), shared_from_this(), grant, response);
    if (storage == nullptr) {
      Response opened = call(wire::Open{grant.hold});
      opened.as<wire::Opened>();
      map_devices(opened);
      storage = buffers_.take(lock(), shared_from_this(), grant, opened);
    }
    if (storage == nullptr) fail_without_descriptors();
    storages.push_back(StorageRef::adopt(storage));
  }
  release_the_rest.dismiss();
  return storages;
}

StorageRef Session::allocate(std::uint32_t pool, std::uint64_t length, Nanos timeout, bool* zeroed) {
  if (PoolStorage* cached = reuse(pool, length)) return StorageRef::adopt(cached);
  if (const bool any_fenced = !fenced_(lock()).empty(); any_fenced) {
    release_finished();
    if (PoolStorage* cached = reuse(pool, length)) return StorageRef::adopt(cached);
  }
  if (Lock held = lock(); channels_.end_taken(held)) {
    held.unlock();
    if (PoolStorage* cached = reuse(pool, length)) return StorageRef::adopt(cached);
  }
  if (length >= kMiB) const Garbage in_the_way = cache_.make_way_for(lock(), pool, length);
  const std::uint32_t spares = forecast_(lock()).spares_for(length);
  Response response = call(wire::Allocate{pool, length, timeout, spares});
  const std::span<const wire::Grant> grants = grants_in(response.reply.result);
  if (grants.empty()) response.raise();
  if (zeroed != nullptr) *zeroed = grants.front().zeroed;
  StorageRef storage = std::move(adopt(grants.first(1), response).front());
  if (grants.size() > 1) buffers_.add_spares(lock(), shared_from_this(), grants.subspan(1));
  return storage;
}

[[gnu::flatten]] PoolStorage* Session::reuse(std::uint32_t pool, std::uint64_t length) {
  channels_.hints().before_allocating();
  const std::lock_guard lock(mutex_);
  PoolStorage* storage = cache_.empty(lock) ? nullptr : buffers_.reuse(lock, pool, length);
  // A buffer that was lent reaches the cache only when someone sees that it is back.
  return storage == nullptr && channels_.sweep(lock) ? buffers_.reuse(lock, pool, length) : storage;
}

void Session::release(PoolStorage* storage) noexcept {
  // Declared first, because it may be the session's last owner.
  std::unique_ptr<PoolStorage> garbage;
  const std::lock_guard lock(mutex_);
  if (storage->child_needs() != PoolStorage::ChildNeeds::nothing && keep_for_child(lock, *storage)) return;
  garbage = buffers_.release(lock, storage);
}

bool Session::keep_for_child(Locked lock, PoolStorage& storage) noexcept {
  return handoff_.keep_for_child(lock, storage, [self = shared_from_this()] {
    const auto kept = self->handoff_.take_kept(self->lock());
    if (!kept) return false;
    for (PoolStorage* one : *kept) self->release(one);
    return true;
  });
}

void Session::release_after(PoolStorage* storage, std::unique_ptr<memory::Fence> fence) noexcept {
  if (!fence || fence->complete()) return release(storage);
  // Taken first: once the storage is in the list, another thread may release it, and with it the session.
  std::shared_ptr<Session> self = shared_from_this();
  fenced_(lock()).add(storage, std::move(fence));
  watch_fences(std::move(self));
}

bool Session::release_finished() noexcept {
  Lock lock(mutex_);
  const std::vector<PoolStorage*> finished = fenced_(lock).take_finished();
  const bool none_left = fenced_(lock).empty();
  lock.unlock();
  for (PoolStorage* storage : finished) release(storage);
  return none_left;
}

void Session::await_fences() noexcept {
  std::vector<FencedReleases::Entry> entries = fenced_(lock()).take_all();
  for (auto& [storage, fence] : entries) {
    try {
      fence->wait();
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch)
      // It has failed, or it must be looked at again later.
    }
    release_after(storage, std::move(fence));
  }
}

}  // namespace tensord::detail
