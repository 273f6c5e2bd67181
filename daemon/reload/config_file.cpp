#include "daemon/reload/config_file.hpp"

#include <filesystem>

#include "base/fail.hpp"
#include "base/mapped_file.hpp"
#include "memory/system_memory.hpp"

namespace tensord::daemon {

ConfigFile::ConfigFile(std::string path, Supervisor& supervisor)
    : path_(std::move(path)), supervisor_(supervisor), copies_(supervisor.take_all(Kept::config)) {}

Config ConfigFile::read() const {
  const std::uint64_t memory_limit = memory::SystemMemory().limit();
  return path_.empty() ? default_config(memory_limit) : read_config(path_, memory_limit);
}

Config ConfigFile::read_or_inherit(std::string& problem) const {
  if (path_.empty() || copies_.empty()) return read();
  try {
    if (can_be_read_again()) return read();
  } catch (const Error& error) {
    problem = error.what();
  }
  return read_config(cat("/proc/self/fd/", copies_.rbegin()->second.get()), memory::SystemMemory().limit());
}

// A pipe can be read only once, and /dev/fd/N is now another descriptor.
bool ConfigFile::can_be_read_again() const {
  std::error_code ignored;
  return !path_.empty() && !path_.starts_with("/dev/fd/") && !path_.starts_with("/proc/self/fd/") &&
         !std::filesystem::is_fifo(path_, ignored);
}

void ConfigFile::keep(const Config& config) {
  if (path_.empty() || !supervisor_.has_store()) return;
  const std::uint64_t number = copies_.empty() ? 0 : copies_.rbegin()->first + 1;
  Fd copy = copy_of(config);
  supervisor_.keep(Kept::config, number, copy.get());
  for (const auto& [earlier, file] : std::exchange(copies_, {})) supervisor_.forget(Kept::config, earlier);
  copies_[number] = std::move(copy);
}

Fd copy_of(const Config& config) {
  Fd copy = sealed_memfd("tensord-config", config.text.size());
  if (std::cmp_not_equal(::write(copy.get(), config.text.data(), config.text.size()), config.text.size())) {
    fail_errno("cannot copy the config");
  }
  return copy;
}

}  // namespace tensord::daemon
