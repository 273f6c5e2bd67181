#pragma once

#include "daemon/config/config.hpp"

// These start the CUDA driver, which no child of a later fork could use.
namespace tensord::daemon {

// A pool for each GPU that works. A machine without the driver has none.
void add_gpu_pools(std::vector<PoolSettings>& pools);

// Finds the GPU that each cuda pool names, and works out the sizes that are shares of its memory.
void place_on_gpus(std::vector<PoolSettings>& pools);

}  // namespace tensord::daemon
