#pragma once

#include <sstream>

#include "support/tensors.hpp"

namespace tensord::test {

// A daemon whose pool has a disk.
struct DiskDaemon {
  explicit DiskDaemon(const std::string& capacity = "16MiB", const std::string& more = "",
                      std::function<void()> prepare = {})
      : daemon(pool_config(capacity, cat("disk = '", folder(), "'\n", more)), std::move(prepare)) {}

  [[nodiscard]] std::string folder() const { return volume / "disk"; }
  [[nodiscard]] std::string file_of(std::uint64_t revision) const { return cat(folder(), "/values/", revision); }
  void stop_and_start() {
    client.close();
    daemon.kill();
    daemon.start();
    client = daemon.connect();
  }
  std::uint64_t persist(const std::string& name, std::uint64_t bytes, char byte, const PutOptions& options = {}) const {
    return client.put(name, filled(client, bytes, byte), options, Persist::yes);
  }
  std::uint64_t cache(const std::string& name, std::uint64_t bytes, char byte) const {
    return client.put(name, filled(client, bytes, byte), {.evictable = true});
  }
  [[nodiscard]] bool holds(const std::string& name, char byte) const {
    return is_filled(client.get(name).tensor(), byte);
  }
  // The sum of its samples.
  [[nodiscard]] std::uint64_t metric(const std::string& name) const {
    std::istringstream lines(client.metrics());
    std::uint64_t sum = 0;
    for (std::string line; std::getline(lines, line);) {
      if (line.starts_with(cat("tensord_", name, "{"))) sum += std::stoull(line.substr(line.rfind(' ')));
    }
    return sum;
  }

  TempDir volume;
  Daemon daemon;
  Client client = daemon.connect();
};

}  // namespace tensord::test
