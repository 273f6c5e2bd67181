#include "daemon/config/reload.hpp"

#include <algorithm>
#include <tuple>

#include "base/fail.hpp"
#include "base/text.hpp"

namespace tensord::daemon {
namespace {

auto memory_of(const PoolSettings& settings) {
  return std::tie(settings.pool.memory, settings.backing, settings.huge_pages, settings.heap, settings.gpu.device);
}

}  // namespace

const PoolSettings* find_pool(const Config& config, std::string_view name) {
  const auto found =
      std::ranges::find_if(config.pools, [&](const PoolSettings& each) { return each.pool.name == name; });
  return found == config.pools.end() ? nullptr : &*found;
}

void require_reloadable(const Config& running, const Config& next) {
  const auto refuse = [&](const auto&... what) {
    fail(Code::unsupported, what..., " while the daemon runs; undo that, or restart it");
  };
  if (next.socket != running.socket) {
    fail(Code::unsupported,
         "socket cannot change while the daemon runs; undo that, or stop the daemon and start it again, which empties "
         "it");
  }
  if (next.spin != running.spin) refuse("spin cannot change");
  if (next.metrics != running.metrics) refuse("metrics cannot change");
  for (const PoolSettings& old : running.pools) {
    const PoolSettings* now = find_pool(next, old.pool.name);
    if (now == nullptr) refuse("pool ", quote(old.pool.name), " cannot be removed");
    if (memory_of(*now) != memory_of(old)) refuse("the memory of pool ", quote(old.pool.name), " cannot change");
    if (now->disk.folder != old.disk.folder) refuse("the disk of pool ", quote(old.pool.name), " cannot change");
  }
  for (const PoolSettings& now : next.pools) {
    if (find_pool(running, now.pool.name) == nullptr) refuse("pool ", quote(now.pool.name), " cannot be added");
  }
  if (next.add_device_pools != running.add_device_pools) {
    refuse("a config gets pools for the machine's GPUs and DMA heaps only if it names no pool, and that cannot change");
  }
}

}  // namespace tensord::daemon
