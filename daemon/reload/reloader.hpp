#pragma once

#include "daemon/io/event_loop.hpp"
#include "daemon/reload/config_file.hpp"

namespace tensord::daemon {

// Holds the config in force, and reads the file again when asked. A file that is bad, or that changes what only a
// restart can change, leaves the old config in force. For the loop's thread; the reading happens on a worker.
class Reloader {
 public:
  using Apply = std::function<void(const Config&)>;

  // `apply` puts a config that has passed the checks in force.
  Reloader(EventLoop& loop, ConfigFile& file, Config config, Apply apply);

  // Calls that come while it is reading lead to one more reading afterwards.
  void reload();

  [[nodiscard]] const Config& config() const { return config_; }
  [[nodiscard]] bool last_reload_failed() const { return failed_; }

 private:
  void put_in_force(const Config& config);

  EventLoop& loop_;
  ConfigFile& file_;
  Config config_;
  Apply apply_;
  unsigned wanted_ = 0;
  bool failed_ = false;
};

}  // namespace tensord::daemon
