#include "daemon/devices/device_starter.hpp"

#include <algorithm>

#include "base/text.hpp"
#include "daemon/common/log.hpp"
#include "daemon/config/reload.hpp"
#include "daemon/supervisor/blame.hpp"

namespace tensord::daemon {
namespace {

// NVIDIA's driver takes up to 3 s for each GPU that is not in persistence mode.
constexpr Nanos kPatienceWithDriver = 60 * kSecond;
constexpr Nanos kLongestPauseOfProbes = 300 * kSecond;
constexpr blame::Suspect kProbing{blame::Suspect::Kind::probe};

}  // namespace

DeviceStarter::DeviceStarter(EventLoop& loop, const Parts& parts)
    : parts_(parts),
      patience_(loop, [this] { fail_all("its driver has not started within a minute; check with nvidia-smi"); }),
      next_probe_(loop, [this] { probe(); }) {}

void DeviceStarter::start() {
  if (!probe_may_be_slow(parts_.config)) return apply(probe_devices(parts_.config));
  parts_.broker.await_pools();
  patience_.set(monotonic_now() + kPatienceWithDriver);
  probe();
}

void DeviceStarter::probe() {
  if (blame::refuses(kProbing)) {
    next_probe_.set(monotonic_now() + kLongestPauseOfProbes);
    return fail_all("starting its driver has crashed the daemon twice; check with nvidia-smi");
  }
  parts_.driver.run([this, config = parts_.config]() -> Task {
    const blame::Attempt attempt(kProbing);
    return [this, found = probe_devices(config)] { apply(found); };
  });
}

void DeviceStarter::apply(const Probe& probe) {
  for (const std::string& reason : probe.broken_devices) warn_once(reason);
  if (!probe.driver_fault.empty()) warn_once(cat("there are no GPU pools for now: ", probe.driver_fault));
  for (const Probe::Found& found : probe.pools) {
    if (found.provider) place(found);
  }

  bool again = !probe.driver_fault.empty();
  for (Pool& pool : parts_.pools) {
    if (!pool.awaits_device()) continue;
    const std::string name = pool.config().name;
    const auto found = std::ranges::find(probe.pools, name, [](const auto& any) { return any.settings.pool.name; });
    const std::string& fault = found != probe.pools.end() ? found->fault : probe.driver_fault;
    if (fault.empty()) {
      pool.remove();
      log::warning("pool ", quote(name), " has lost its device; what it holds stays until it is removed or released");
    } else {
      pool.set_fault(fault);
      warn_once(cat("pool ", quote(name), " takes no allocations for now: ", fault));
      again = true;
    }
  }
  if (again) next_probe_.set(monotonic_now() + std::exchange(pause_, std::min(2 * pause_, kLongestPauseOfProbes)));
  announce();
}

// A pool that the daemon before had is the same one only if it is still on the same device.
void DeviceStarter::place(const Probe::Found& found) {
  std::vector<Pool>& pools = parts_.pools;
  const std::string& name = found.settings.pool.name;
  auto pool = std::ranges::find_if(pools, [&](const Pool& any) {
    return any.config().name == name && (any.config().device.empty() || any.config().device == found.device.uuid);
  });
  if (pool == pools.end()) {
    // The config may have been reloaded during the probe.
    const PoolSettings* configured = find_pool(parts_.config, name);
    try {
      if (pools.size() == shared::kMaxPools) fail(Code::out_of_memory, "the daemon has ", pools.size(), " pools");
      pool = pools.emplace(pools.end(), configured != nullptr ? *configured : found.settings, "",
                           new_control_table(parts_.supervisor, pools.size()));
    } catch (const Error& error) {
      return warn_once(cat("cannot add pool ", quote(name), ": ", error.what()));
    }
  }
  if (!pool->awaits_device()) return;
  pool->take_device(found);
  log::info("pool ", quote(name), ": ", format_bytes(pool->config().capacity), " of ",
            to_string(pool->config().memory));
}

void DeviceStarter::fail_all(const std::string& reason) {
  warn_once(cat("no GPU takes allocations for now: ", reason));
  for (Pool& pool : parts_.pools) {
    if (pool.awaits_device()) pool.set_fault(reason);
  }
  announce();
}

void DeviceStarter::announce() {
  patience_.set(kNever);
  std::vector<broker::PoolConfig> configs;
  std::vector<shared::ControlCell*> tables;
  std::vector<journal::PoolIdentity> identities;
  for (const Pool& pool : parts_.pools) {
    configs.push_back(pool.config());
    tables.push_back(pool.cells());
    identities.push_back(pool.identity());
  }

  const auto looks_the_same = [](const broker::PoolConfig& one, const broker::PoolConfig& other) {
    return one.name == other.name && one.device == other.device;
  };
  // Before the calls that wait are served, since their replies may name the new pools.
  if (!std::ranges::equal(configs, parts_.broker.pools(), looks_the_same))
    parts_.connections.end_all_that_are_welcomed();
  parts_.committer.carry_out();

  parts_.broker.set_pools(std::move(configs), std::move(tables));
  parts_.recorder.write_down(std::move(identities), parts_.broker.state());
  parts_.connections.send_overdue_welcomes();
  parts_.broker.advance(monotonic_now());
  parts_.committer.carry_out();
}

void DeviceStarter::warn_once(const std::string& text) {
  if (warnings_.insert(text).second) log::warning(text);
}

}  // namespace tensord::daemon
