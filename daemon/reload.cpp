// Reading the config again, on SIGHUP.

#include "daemon/config/reload.hpp"
#include "daemon/common/log.hpp"
#include "daemon/memory/gpu_pools.hpp"
#include "daemon/server.hpp"

namespace tensord::daemon {

// On a worker, because looking up users can wait for a directory server.
void Server::reload() {
  if (!config_file_.can_be_read_again())
    return log::info("nothing to reload: the daemon has no config, or read it from a pipe");
  if (reloads_wanted_++ != 0) return;
  loop_.work([this, running = config_] {
    std::optional<Config> next;
    std::string problem;
    try {
      Config read = config_file_.read();
      require_reloadable(running, read);
      place_on_gpus(read.pools);
      next = std::move(read);
    } catch (const Error& error) {
      problem = error.what();
    }
    loop_.post([this, next = std::move(next), problem] {
      reload_failed_ = !next;
      if (next) reconfigure(*next);
      if (!next) log::at(log::Level::error, "the old config stays in force: ", problem);
      if (std::exchange(reloads_wanted_, 0) > 1) reload();
    });
  });
}

void Server::reconfigure(const Config& config) {
  config_ = config;
  std::vector<broker::PoolConfig> pools;
  for (Pool& pool : pools_) {
    // The pools that the daemon has added for its devices are not in the file.
    if (const PoolSettings* settings = find_pool(config, pool.config().name)) pool.reconfigure(settings->pool);
    pools.push_back(pool.config());
  }
  broker_.reconfigure(pools, config.limits, static_cast<Nanos>(config.linger.count()), monotonic_now());
  for (auto& [uid, account] : accounts_) account.limits = broker_.limits_of({.uid = uid});
  carry_out();
  try {
    config_file_.keep(config);
  } catch (const Error& error) {
    log::warning(error.what());
  }
  log::set_level(config.log_level);
  log::info("reloaded the config");
}

}  // namespace tensord::daemon
