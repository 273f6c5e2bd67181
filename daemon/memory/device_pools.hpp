#pragma once

#include "daemon/config/config.hpp"

// These start drivers, which no child of a later fork could use.
namespace tensord::daemon {

// A pool for each heap and each GPU that works. A heap's has the capacity of the first pool.
void add_device_pools(std::vector<PoolSettings>& pools);

// Finds the device that a pool names, and works out the sizes that are shares of its memory.
void place_on_devices(std::vector<PoolSettings>& pools);

}  // namespace tensord::daemon
