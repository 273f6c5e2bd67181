#pragma once

#include <set>

#include "base/mapped_file.hpp"
#include "daemon/config/config.hpp"
#include "memory/provider.hpp"
#include "shared/control.hpp"

namespace tensord::daemon {

// What a pool needs from the system before it has any segment.
class Pool {
 public:
  // `identity` keeps this daemon's POSIX segments apart from other daemons'.
  Pool(const PoolSettings& settings, const std::string& identity, Fd control_table);

  [[nodiscard]] const broker::PoolConfig& config() const { return config_; }
  // Takes the capacity, quota, rights and prefixes.
  void reconfigure(const broker::PoolConfig& rules);
  [[nodiscard]] memory::Provider& provider() const { return *provider_; }

  [[nodiscard]] shared::ControlCell* cells() const { return reinterpret_cast<shared::ControlCell*>(cells_.data()); }
  [[nodiscard]] Fd open_control_table(bool writable) const;
  // Only while the pool has no buffer.
  void discard_cells() const { punch_hole(control_table_.get(), 0, shared::kControlTableBytes); }

 private:
  broker::PoolConfig config_;
  std::unique_ptr<memory::Provider> provider_;
  Fd control_table_;
  MappedFile cells_;
};

// The pools that the daemon would have on this machine.
std::vector<PoolSettings> all_pools(const Config& config);
// The same, but throws if the device of one does not work.
std::vector<PoolSettings> checked_pools(const Config& config);

// Removes what daemons with this identity have in /dev/shm.
void remove_posix_segments(const std::string& identity, const std::set<std::string>& except = {});

}  // namespace tensord::daemon
