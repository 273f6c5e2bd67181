#include "daemon/memory/gpu_pools.hpp"

#include "base/fail.hpp"
#include "base/quantities.hpp"
#include "base/text.hpp"
#include "daemon/common/log.hpp"
#include "memory/cuda/cuda_provider.hpp"

namespace tensord::daemon {
namespace {

void place_on_gpu(PoolSettings& settings) {
  const auto& [device, capacity, quota] = settings.gpu;
  broker::PoolConfig& pool = settings.pool;
  try {
    const memory::DeviceInfo& gpu = device.starts_with("cuda:")
                                        ? memory::cuda::find_gpu(std::stoi(device.substr(device.find(':') + 1)))
                                        : memory::cuda::find_gpu(device);
    pool.device = gpu.uuid;
    pool.capacity = parse_size(capacity, gpu.bytes);
    if (!quota.empty()) pool.quota = parse_size(quota, pool.capacity);
  } catch (const Error& error) {
    fail(error.code(), "pool ", quote(pool.name), ": ", error.what());
  }
}

}  // namespace

void add_gpu_pools(std::vector<PoolSettings>& pools) {
  std::vector<memory::DeviceInfo> gpus;
  try {
    gpus = memory::cuda::visible_gpus();
  } catch (const Error& error) {
    return log::debug(cat("no GPU pools: ", error.what()));
  }
  for (const memory::DeviceInfo& gpu : gpus) {
    try {
      memory::cuda_provider(gpu);
      pools.push_back(
          {.pool = {.name = cat("cuda", gpu.ordinal), .memory = Memory::cuda}, .gpu = {.device = gpu.uuid}});
    } catch (const Error& error) {
      log::warning(error.what());
    }
  }
}

void place_on_gpus(std::vector<PoolSettings>& pools) {
  for (PoolSettings& settings : pools) {
    if (settings.pool.memory == Memory::cuda) place_on_gpu(settings);
  }
}

}  // namespace tensord::daemon
