#pragma once

#include <vector>

#include "base/mapped_file.hpp"
#include "buffers/pool_storage.hpp"
#include "shared/ledger.hpp"

namespace tensord::detail {

class Connection;

// A session's holds: the ledger in which the daemon sees them, and the storage that each belongs to. It gives a hold
// back in such a way that the daemon never hears of that before a fork that came first.
class HoldTable {
 public:
  // The reference is kept, because the child of a fork gets another connection.
  HoldTable(MappedFile ledger, const std::shared_ptr<Connection>& connection)
      : connection_(connection), ledger_(std::move(ledger)) {}

  [[nodiscard]] shared::Ledger ledger() const { return shared::Ledger(ledger_.data()); }
  [[nodiscard]] bool is_cached(shared::HoldId hold) const { return ledger().is(hold, shared::HoldState::cached); }
  // False only if the daemon need not be asked.
  [[nodiscard]] bool may_be_held_elsewhere(const PoolStorage& storage) const;

  void remember(Locked lock, PoolStorage& storage);
  void forget(Locked lock, const PoolStorage& storage) noexcept;
  // Gives a borrowed storage a hold. With no storage, it gives the hold back.
  void adopt(Locked lock, PoolStorage* storage, shared::HoldId hold) noexcept;
  // The storage goes on without its hold, and the daemon is not told.
  [[gnu::noinline]] void disown(Locked lock, PoolStorage& storage) noexcept;
  [[gnu::noinline]] void give_back(Locked lock, shared::HoldId hold) noexcept;
  void give_back_if_unused(Locked lock, PoolStorage& storage) noexcept;

  void freeze_to_lend(Locked lock, PoolStorage& storage) const noexcept;
  // Undoes that without the daemon, once the loans are back. Fails if the buffer may have another holder.
  [[nodiscard]] bool try_reclaim(Locked lock, const PoolStorage& storage) const;

  // Those that have a hold, by slot.
  [[nodiscard]] std::vector<PoolStorage*> storages(Locked lock) const;
  // How many handles there are on these holds.
  [[nodiscard]] std::uint64_t handles_on(Locked lock, const std::vector<shared::HoldId>& holds) const;

  // Whether the daemon has yet to handle a Fork, so that the ledger does not show what the child holds.
  [[nodiscard]] bool fork_in_flight() const {
    return ledger().header().forks_done.load(std::memory_order_acquire) != forks_;
  }
  [[nodiscard]] std::uint64_t forks(Locked /*lock*/) const { return forks_; }
  void set_forks(Locked /*lock*/, std::uint64_t forks) { forks_ = forks; }
  void switch_ledger_in_child(Locked lock, MappedFile ledger) noexcept;

 private:
  const std::shared_ptr<Connection>& connection_;
  MappedFile ledger_;
  std::atomic<std::uint64_t> forks_ = 0;
  Guarded<std::vector<PoolStorage*>, Locked> by_slot_;
};

}  // namespace tensord::detail
