#pragma once

#include <tensord/options.hpp>

#include "connection/connection.hpp"
#include "session/fork_handoff.hpp"
#include "session/retirement_watcher.hpp"
#include "session/spare_forecast.hpp"
#include "threads/fork_exclusion.hpp"

namespace tensord::detail {

class ClientState;

[[noreturn]] void fail_without_descriptors();

// One client, as the daemon counts them. Each of its buffers keeps it alive, and any thread may use it.
//
// Its parts own the state, under one mutex. The session itself has the steps that go between them and the daemon, and
// takes the lock for each.
class Session final : public std::enable_shared_from_this<Session>, private ForkListener {
 public:
  static constexpr std::uint32_t kNoPool = PoolDirectory::kNoPool;

  static std::shared_ptr<Session> open(const ConnectOptions& options);
  [[gnu::noinline]] ~Session();
  // Closes its channel ends and empties the cache for good. The session ends when its last buffer is released.
  void close() noexcept;

  [[nodiscard]] Lock lock() { return Lock(mutex_); }
  // The same, for a scope that never lets go of it.
  [[nodiscard]] std::lock_guard<SessionMutex> guard() { return std::lock_guard(mutex_); }
  [[nodiscard]] Connection& connection() const { return *connection_; }
  [[nodiscard]] HoldTable& holds() { return holds_; }
  [[nodiscard]] Mappings& mappings(Locked lock) { return mappings_(lock); }
  [[nodiscard]] BufferLifecycle& buffers() { return buffers_; }
  [[nodiscard]] ChannelRegistry& channels() { return channels_; }

  // The client that opened it, while that lives. Set it before another thread can see the session.
  [[nodiscard]] std::shared_ptr<ClientState> owner() const { return owner_.lock(); }
  void set_owner(std::weak_ptr<ClientState> owner) { owner_ = std::move(owner); }

  // Whether new work needs another session: its daemon is gone, it stayed with a fork's parent, or the program has
  // closed its descriptors. In the last case it still serves the buffers that it has.
  [[nodiscard]] bool lost() const { return connection_->lost(); }
  // Whether it is lost, and can make no calls either.
  [[nodiscard]] bool gone() const { return connection_->gone(); }
  [[nodiscard]] const std::string& socket() const { return connection_->address().path; }
  [[nodiscard]] const std::string& secret() const { return connection_->address().secret; }

  [[nodiscard]] bool has_feature(std::string_view name) const {
    return std::ranges::count(connection_->features(), name) != 0;
  }

  [[nodiscard]] const std::vector<wire::Pool>& pools() const { return pools_.list(); }
  [[nodiscard]] std::uint32_t default_pool() const { return pools_.default_pool(); }
  // After an allocation among these pools has failed: whether a restart is why, so that it is worth another attempt.
  // It may ask the daemon, which a task cannot do inside a catch block.
  [[nodiscard]] bool outdates(const std::vector<wire::Pool>& seen, const Error& failure);
  // Waits until the daemon has found its devices, and brings the pools up to date.
  void await_pools();

  // Any call. Take the grants in its response with adopt().
  Response call(wire::Call call, std::span<const int> descriptors = {});
  template <class Result>
  Result ask(wire::Call request) {
    return std::move(call(std::move(request)).as<Result>());
  }
  // Maps what the response brings of devices' memory, which must not be done under the lock. adopt() calls it itself.
  void map_devices(Response& response);
  // If it throws, it has released them all.
  std::vector<StorageRef> adopt(std::span<const wire::Grant> grants, Response& response);
  // A storage with one handle from the cache, or null. It never waits.
  PoolStorage* reuse(std::uint32_t pool, std::uint64_t length);
  // From the cache and with no system call, if it can.
  StorageRef allocate(std::uint32_t pool, std::uint64_t length, Nanos timeout, bool* zeroed = nullptr);

  // Takes the storage whose last handle has gone.
  void release(PoolStorage* storage) noexcept;
  // The same, once the fence is complete.
  [[gnu::noinline]] void release_after(PoolStorage* storage, std::unique_ptr<memory::Fence> fence) noexcept;
  // Releases what devices have finished with. Returns whether nothing else waits for one.
  bool release_finished() noexcept;

 private:
  Session(std::shared_ptr<Connection> connection, MappedFile ledger, std::vector<wire::Pool> pools);

  void follow_restart();
  void ask_for_welcome();
  void tidy();
  void await_fences() noexcept;
  [[gnu::noinline, gnu::cold]] bool keep_for_child(Locked lock, PoolStorage& storage) noexcept;

  void before_fork() noexcept override { handoff_.prepare(lock()); }
  void after_fork_in_parent() noexcept override { handoff_.finish_in_parent(); }
  void after_fork_in_child() noexcept override;

  // Each part may use only those above it.
  std::weak_ptr<ClientState> owner_;
  SessionMutex mutex_;
  // Replaced only in the child of a fork, while that has one thread.
  std::shared_ptr<Connection> connection_;
  PoolDirectory pools_;
  HoldTable holds_;
  Guarded<Mappings, Locked> mappings_;
  Guarded<SpareForecast, Locked> forecast_;
  BufferCache cache_{holds_};
  BufferLifecycle buffers_{connection_, pools_, holds_, mappings_, cache_};
  Guarded<FencedReleases, Locked> fenced_;
  ChannelRegistry channels_;
  RetirementWatcher retirements_;
  ForkHandoff handoff_{connection_, holds_, mappings_, buffers_, fenced_, channels_};
};

}  // namespace tensord::detail
