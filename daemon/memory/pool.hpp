#pragma once

#include <set>

#include "base/mapped_file.hpp"
#include "daemon/memory/device_probe.hpp"
#include "daemon/supervisor/supervisor.hpp"
#include "journal/journal.hpp"
#include "shared/control.hpp"

namespace tensord::daemon {

// What a pool needs from the system before it has any segment. One that needs a driver begins without it: it serves
// what is in it already, and takes allocations once it has its device. For the loop's thread.
class Pool {
 public:
  // `identity` keeps this daemon's POSIX segments apart from other daemons'.
  Pool(PoolSettings settings, const std::string& identity, Fd control_table);

  [[nodiscard]] const broker::PoolConfig& config() const { return config_; }
  [[nodiscard]] journal::PoolIdentity identity() const;
  // Takes the capacity, quota, rights and prefixes.
  void reconfigure(const PoolSettings& settings);
  [[nodiscard]] const std::shared_ptr<memory::Provider>& provider() const { return provider_; }

  [[nodiscard]] bool awaits_device() const;
  void take_device(const Probe::Found& found);
  // Allocations are refused with this reason, until it has its device.
  void set_fault(std::string reason);
  // It stays only for what is still in it.
  void remove();

  [[nodiscard]] shared::ControlCell* cells() const { return reinterpret_cast<shared::ControlCell*>(cells_.data()); }
  [[nodiscard]] Fd open_control_table(bool writable) const;
  // Only while the pool has no buffer.
  void discard_cells() const { punch_hole(control_table_.get(), 0, shared::kControlTableBytes); }

 private:
  void derive_config();

  PoolSettings settings_;
  std::optional<std::uint64_t> device_bytes_;
  std::string fault_;
  std::shared_ptr<memory::Provider> provider_;
  broker::PoolConfig config_;
  Fd control_table_;
  MappedFile cells_;
};

// For the pool with this number. The store has it before it is returned.
Fd new_control_table(const Supervisor& supervisor, std::size_t number);

// The pools that the daemon would have on this machine. Throws if the device of one does not work.
std::vector<broker::PoolConfig> checked_pools(const Config& config, bool with_drivers);

// Removes what daemons with this identity have in /dev/shm.
void remove_posix_segments(const std::string& identity, const std::set<std::string>& except = {});

}  // namespace tensord::daemon
