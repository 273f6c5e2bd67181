#include "daemon/memory/device_pools.hpp"

#include "base/fail.hpp"
#include "base/quantities.hpp"
#include "base/text.hpp"
#include "daemon/common/log.hpp"
#include "memory/device.hpp"
#include "memory/providers.hpp"

namespace tensord::daemon {
namespace {

void place_on_device(PoolSettings& settings) {
  const auto& [name, capacity, quota] = settings.gpu;
  broker::PoolConfig& pool = settings.pool;
  try {
    const memory::DeviceInfo* device = memory::pool_kind(pool.memory).find_device(name);
    if (device == nullptr) return;
    pool.device = device->uuid;
    pool.capacity = parse_size(capacity, device->bytes);
    if (!quota.empty()) pool.quota = parse_size(quota, pool.capacity);
  } catch (const Error& error) {
    fail(error.code(), "pool ", quote(pool.name), ": ", error.what());
  }
}

}  // namespace

void add_device_pools(std::vector<PoolSettings>& pools) {
  for (const memory::PoolKind* kind : memory::pool_kinds()) {
    const memory::Survey survey = kind->survey();
    if (!survey.why_none.empty()) log::debug(survey.why_none);
    for (const std::string& reason : survey.broken) log::warning(reason);
    for (const auto& [name, options] : survey.working) {
      pools.push_back({.pool = {.name = name, .memory = kind->memory(), .capacity = pools[0].pool.capacity},
                       .heap = options.heap,
                       .gpu = {.device = options.device}});
    }
  }
}

void place_on_devices(std::vector<PoolSettings>& pools) {
  for (PoolSettings& settings : pools) place_on_device(settings);
}

}  // namespace tensord::daemon
