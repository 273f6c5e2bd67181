#pragma once

#include <tensord/error.hpp>

#include "daemon/config/config.hpp"
#include "memory/device.hpp"
#include "memory/provider.hpp"

// Which pools a daemon has on this machine. Those of kinds that need a driver are found apart from the others, because
// a driver may take many seconds to start, or fail.
namespace tensord::daemon {

[[nodiscard]] bool needs_driver(Memory memory);

// Those of the config and, if that names none, one for each heap. It starts no driver.
std::vector<PoolSettings> pools_before_drivers(const Config& config);

struct Probe {
  struct Found {
    PoolSettings settings;
    memory::DeviceInfo device{};
    std::shared_ptr<memory::Provider> provider{};  // Null if there is a fault.
    std::string fault{};
  };

  // The config's pools that need a driver or, if it names no pool, one for each such device that works.
  std::vector<Found> pools;
  // Only in that last case: why a driver that is installed does not start, and why other devices have no pool.
  std::string driver_fault;
  std::vector<std::string> broken_devices;
};

// Whether probe_devices() has a driver to start. If not, it returns at once.
[[nodiscard]] bool probe_may_be_slow(const Config& config);
// No child of a later fork can use the drivers.
Probe probe_devices(const Config& config);

}  // namespace tensord::daemon
