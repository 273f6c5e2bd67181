#pragma once

#include <forward_list>
#include <tensord/options.hpp>

#include "buffers/buffer_cache.hpp"
#include "buffers/mappings.hpp"
#include "channel/departed_links.hpp"
#include "connection/connection.hpp"
#include "connection/quick_mutex.hpp"
#include "shared/ledger.hpp"

namespace tensord::detail {

class ChannelLink;
class ClientState;
class End;

[[noreturn]] void fail_without_descriptors();

// One client, as the daemon counts them: a lifeline, a ledger and the holds in it. Each of its buffers keeps it alive.
class Session : public std::enable_shared_from_this<Session> {
 public:
  static constexpr std::uint32_t kNoPool = UINT32_MAX;

  static std::shared_ptr<Session> open(const ConnectOptions& options);
  Session(const Session&) = delete;
  Session& operator=(const Session&) = delete;
  [[gnu::noinline]] ~Session();

  // Empties the cache for good. The session ends when its last buffer is released.
  void close() noexcept;
  // Whether new work needs another session: its daemon is gone, it stayed with a fork's parent, or the program has
  // closed its descriptors. In the last case it still serves the buffers that it has.
  [[nodiscard]] bool lost() const { return connection_->lost(); }
  // The same, even if no call has shown it yet. Not for hot paths.
  [[nodiscard]] bool found_lost() { return connection_->found_lost(); }
  // Whether it is lost, and can make no calls either.
  [[nodiscard]] bool gone() { return lost() && found_gone(); }
  [[nodiscard]] bool found_gone() { return connection_->found_gone(); }
  // After an allocation among these pools has failed: whether a restart is why, so that it is worth another attempt.
  // It may ask the daemon, which a task cannot do inside a catch block.
  [[nodiscard]] bool outdates(const std::vector<wire::Pool>& seen, const Error& failure);

  // The client that opened it, while that lives. Set it before another thread can see the session.
  [[nodiscard]] std::shared_ptr<ClientState> owner() const { return owner_.lock(); }
  void set_owner(std::weak_ptr<ClientState> owner) { owner_ = std::move(owner); }

  [[nodiscard]] const std::string& socket() const { return connection_->address().path; }
  [[nodiscard]] const std::string& secret() const { return connection_->address().secret; }
  // A restart may replace the list with a longer one. Each stays valid.
  [[nodiscard]] const std::vector<wire::Pool>& pools() const { return *pools_.load(std::memory_order_acquire); }
  // Where a tensor goes that asks for nothing else, or kNoPool.
  [[nodiscard]] std::uint32_t default_pool() const { return default_pool_.load(std::memory_order_relaxed); }

  // Any call. Take the grants in its response with adopt().
  Response call(wire::Call call, std::span<const int> descriptors = {});
  template <class Result>
  Result ask(wire::Call request) {
    return std::move(call(std::move(request)).as<Result>());
  }

  // Gives up being the name's maker, if it still is.
  void resign(std::string_view name) noexcept { connection_->notify(wire::Resign{std::string(name)}); }
  // If it throws, it has released them all.
  std::vector<StorageRef> adopt(std::span<const wire::Grant> grants, Response& response);

  // From the cache and with no system call, if it can.
  StorageRef allocate(std::uint32_t pool, std::uint64_t length, Nanos timeout, bool* zeroed = nullptr);
  // Takes the storage whose last handle has gone.
  void release(PoolStorage* storage) noexcept;
  // The same, once the fence is complete. If that fails, the hold lasts as long as the process, like a dead writer's.
  void release_after(PoolStorage* storage, std::unique_ptr<memory::Fence> fence) noexcept;
  // Releases what devices have finished with. Returns whether nothing else waits for one.
  bool release_finished() noexcept;

  [[nodiscard]] bool has_lock_token() const { return ledger().header().lock_token.load() != 0; }
  Control control_of(const PoolStorage& storage);
  // False only if the daemon need not be asked.
  [[nodiscard]] bool may_be_held_elsewhere(const PoolStorage& storage) const;
  // How many handles there are on these holds.
  std::uint64_t handles_on(const std::vector<std::uint64_t>& holds);

  // For channels. See session/session_loans.cpp. These take the lock.
  void add_end(std::weak_ptr<End> end);
  // Returns whether the daemon has heard. If not, the lifeline takes it to whichever daemon reads next.
  bool leave(const wire::Leave& request) noexcept;
  void obtain_hold(PoolStorage& storage);
  Response reopen(const PoolStorage& storage);
  // Without a segment if the buffer is not on loan in that lane.
  std::pair<wire::Grant, std::shared_ptr<const MappedSegment>> inspect(std::uint64_t lane, std::uint64_t buffer);
  bool is_on_loan(PoolStorage& storage);
  bool try_reclaim(PoolStorage& storage, Nanos timeout);

  // These need it.
  QuickMutex& channel_mutex() { return mutex_; }
  [[nodiscard]] const std::atomic<std::uint64_t>& channel_news() const { return ledger().header().channel_news; }
  void signal_release() const noexcept { connection_->signal_release(); }
  [[nodiscard]] bool ended() const { return ended_; }
  void add_link(std::shared_ptr<ChannelLink> link) { links_.push_back(std::move(link)); }
  DepartedLinks departed_links;
  // Takes back what has been returned. False if there is no link to look at.
  bool sweep_loans() noexcept;
  void freeze_to_lend(PoolStorage& storage) noexcept;
  const void* newest_loan = this;  // Only to be prefetched: its link may be gone.
  void end_loan(PoolStorage* storage) noexcept;
  void begin_borrowing(PoolStorage& storage, PoolStorage::Borrowed loan, std::uint64_t length) noexcept;
  void obtain_holds(Lock& lock, Borrower& borrower, std::span<PoolStorage* const> storages);
  // With no storage, it releases the hold.
  void adopt_hold(PoolStorage* storage, shared::HoldId hold) noexcept;
  void give_back_if_unused(PoolStorage& storage) noexcept;

  // The three steps of fork(), with the session locked from the first to the others. See fork.cpp.
  void before_fork() noexcept;
  void after_fork_in_parent() noexcept;
  void after_fork_in_child() noexcept;

 private:
  struct ChildSession;
  // What must be destroyed after the lock is released: it may be the last owner of the session.
  using Garbage = std::vector<std::unique_ptr<PoolStorage>>;

  Session(std::shared_ptr<Connection> connection, MappedFile ledger, std::vector<wire::Pool> pools);

  [[nodiscard]] shared::Ledger ledger() const { return shared::Ledger(ledger_.data()); }
  [[nodiscard]] bool fork_in_flight() const {
    return ledger().header().forks_done.load(std::memory_order_acquire) != forks_;
  }
  void set_pools(std::vector<wire::Pool> pools);
  void adopt_restart();
  bool has_fenced();
  PoolStorage* reuse(std::uint32_t pool, std::uint64_t length);
  std::uint32_t spares_for(std::uint64_t length);
  void cache_spares(std::span<const wire::Grant> spares);
  PoolStorage* add_storage(const wire::Grant& grant, std::shared_ptr<const MappedSegment> segment);
  StorageRef take(const wire::Grant& grant, Response& response);
  std::shared_ptr<const MappedSegment> map(const wire::Grant& grant, Response& response);
  PoolStorage* remember(PoolStorage* storage);
  bool try_cache(PoolStorage& storage) noexcept;
  [[nodiscard]] std::unique_ptr<PoolStorage> dispose(PoolStorage* storage) noexcept;
  void set_aside(PoolStorage& storage) noexcept;
  void forget_segments(std::span<const std::uint64_t> segments) noexcept;
  void close_ends() noexcept;
  void obtain_holds_for_fork();
  [[nodiscard]] std::vector<PoolStorage*> inheritable() const;
  [[gnu::noinline]] bool keeps_for_child(PoolStorage& storage) noexcept;
  bool release_after_forks() noexcept;
  void abandon_links_in_child() noexcept;
  void give_back(shared::HoldId hold) noexcept;
  void end_if_unused() noexcept;
  void forget(const PoolStorage* storage) noexcept;
  void tidy(bool wait_for_fences);
  void await_fences() noexcept;
  bool prepare_child();

  // Replaced only in the child of a fork, while that has one thread.
  std::shared_ptr<Connection> connection_;
  MappedFile ledger_;
  std::forward_list<std::vector<wire::Pool>> lists_of_pools_;
  std::atomic<const std::vector<wire::Pool>*> pools_ = nullptr;
  std::weak_ptr<ClientState> owner_;
  std::atomic<std::uint32_t> default_pool_ = kNoPool;
  std::atomic<std::uint64_t> forks_ = 0;

  QuickMutex mutex_;
  Mappings mappings_;
  BufferCache cache_;
  std::uint64_t revocations_seen_ = 0;
  // The size of the latest allocations that the cache could not serve, and how many in a row had it.
  std::uint64_t run_size_ = 0;
  std::uint32_t run_length_ = 0;
  std::vector<PoolStorage*> by_slot_;
  std::vector<std::weak_ptr<End>> ends_;
  std::vector<std::shared_ptr<ChannelLink>> links_;
  // Released by the program, but a device is still working on them.
  std::vector<std::pair<PoolStorage*, std::unique_ptr<memory::Fence>>> fenced_;
  // Likewise, but a child still needs their loans.
  std::vector<PoolStorage*> awaiting_fork_;
  std::size_t in_use_ = 0;
  bool releases_in_background_ = false;
  bool closed_ = false;
  bool ended_ = false;
  std::unique_ptr<ChildSession> child_;
};

// What a parent makes for its child before the fork.
struct Session::ChildSession {
  MappedFile ledger;
  std::shared_ptr<Connection> connection;
  // The holds that it gets on what the parent has on loan.
  std::vector<std::pair<PoolStorage*, shared::HoldId>> borrowed;
};

}  // namespace tensord::detail
