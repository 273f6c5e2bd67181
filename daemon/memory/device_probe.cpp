#include "daemon/memory/device_probe.hpp"

#include <algorithm>

#include "memory/providers.hpp"
#include "shared/ledger.hpp"

namespace tensord::daemon {
namespace {

PoolSettings settings_of(const memory::Survey::Pool& found, Memory memory, const Config& config) {
  return {.pool = {.name = found.name, .memory = memory, .capacity = config.pools.front().pool.capacity},
          .heap = found.options.heap,
          .gpu = {.device = found.options.device}};
}

Probe::Found open_device(PoolSettings settings) {
  Probe::Found found{std::move(settings)};
  try {
    const memory::PoolKind& kind = memory::pool_kind(found.settings.pool.memory);
    const memory::DeviceInfo& device = kind.driver()->find_device(found.settings.gpu.device);
    found.provider = kind.provider({.device = device.uuid});
    found.device = device;
  } catch (const Error& error) {
    found.fault = error.what();
  }
  return found;
}

}  // namespace

bool needs_driver(Memory memory) { return memory::pool_kind(memory).driver() != nullptr; }

std::vector<PoolSettings> pools_before_drivers(const Config& config) {
  std::vector<PoolSettings> pools = config.pools;
  for (const memory::PoolKind* kind : memory::pool_kinds()) {
    if (!config.add_device_pools || kind->driver() != nullptr) continue;
    for (const memory::Survey::Pool& found : kind->survey().working)
      pools.push_back(settings_of(found, kind->memory(), config));
  }
  pools.resize(std::min<std::size_t>(pools.size(), shared::kMaxPools));
  return pools;
}

bool probe_may_be_slow(const Config& config) {
  return std::ranges::any_of(memory::pool_kinds(), [&](const memory::PoolKind* kind) {
    const auto is_of_kind = [&](const PoolSettings& settings) { return settings.pool.memory == kind->memory(); };
    return kind->driver() != nullptr && (config.add_device_pools || std::ranges::any_of(config.pools, is_of_kind)) &&
           kind->driver()->is_installed();
  });
}

Probe probe_devices(const Config& config) {
  Probe probe;
  for (const PoolSettings& settings : config.pools) {
    if (needs_driver(settings.pool.memory)) probe.pools.push_back(open_device(settings));
  }
  for (const memory::PoolKind* kind : memory::pool_kinds()) {
    if (!config.add_device_pools || kind->driver() == nullptr) continue;
    const memory::Survey survey = kind->survey();
    probe.driver_fault += survey.driver_fault;
    probe.broken_devices.insert(probe.broken_devices.end(), survey.broken.begin(), survey.broken.end());
    for (const memory::Survey::Pool& found : survey.working)
      probe.pools.push_back(open_device(settings_of(found, kind->memory(), config)));
  }
  return probe;
}

}  // namespace tensord::daemon
