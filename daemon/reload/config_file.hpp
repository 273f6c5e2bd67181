#pragma once

#include "daemon/config/config.hpp"
#include "daemon/supervisor/supervisor.hpp"

namespace tensord::daemon {

// The config file, and a copy in the store of the text that is in force. A restart must not fail because someone has
// left the file half edited.
class ConfigFile {
 public:
  // Without a path it gives the default.
  ConfigFile(std::string path, Supervisor& supervisor);

  // Throws if the file is bad.
  [[nodiscard]] Config read() const;
  // The same, but after a restart a bad file gives the config of the daemon before, and `problem`.
  [[nodiscard]] Config read_or_inherit(std::string& problem) const;
  [[nodiscard]] bool can_be_read_again() const;
  // Call it once the config is in force.
  void keep(const Config& config);

 private:
  std::string path_;
  Supervisor& supervisor_;
  // The last is in force. There are two if a daemon was killed while it replaced one.
  std::map<std::uint64_t, Fd> copies_;
};

// A file that holds the config's text.
Fd copy_of(const Config& config);

}  // namespace tensord::daemon
