#include "daemon/reload/reloader.hpp"

#include "daemon/common/log.hpp"
#include "daemon/config/reload.hpp"

namespace tensord::daemon {

Reloader::Reloader(EventLoop& loop, ConfigFile& file, Config config, Apply apply)
    : loop_(loop), file_(file), config_(std::move(config)), apply_(std::move(apply)) {}

// On a worker, because looking up users can wait for a directory server.
void Reloader::reload() {
  if (!file_.can_be_read_again())
    return log::info("nothing to reload: the daemon has no config, or read it from a pipe");
  if (wanted_++ != 0) return;
  loop_.work([this, running = config_] {
    std::optional<Config> next;
    std::string problem;
    try {
      Config read = file_.read();
      require_reloadable(running, read);
      next = std::move(read);
    } catch (const Error& error) {
      problem = error.what();
    }
    loop_.post([this, next = std::move(next), problem] {
      failed_ = !next;
      if (next) put_in_force(*next);
      if (!next) log::at(log::Level::error, "the old config stays in force: ", problem);
      if (std::exchange(wanted_, 0) > 1) reload();
    });
  });
}

void Reloader::put_in_force(const Config& config) {
  config_ = config;
  apply_(config);
  try {
    file_.keep(config);
  } catch (const Error& error) {
    log::warning(error.what());
  }
  log::set_level(config.log_level);
  log::info("reloaded the config");
}

}  // namespace tensord::daemon
