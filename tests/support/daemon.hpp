#pragma once

#include <tensord/tensord.hpp>

#include "support/process.hpp"
#include "support/temp_dir.hpp"

namespace tensord::test {

// For a wait that is meant to end well.
inline constexpr Seconds kPatient{60};

// The programs that were built with the tests.
std::string program(std::string_view name);

// To prepare a daemon that is meant to crash.
void write_no_core_files();

class ServingProcess {
 public:
  explicit ServingProcess(pid_t pid) : pid_(pid) {}

  [[nodiscard]] pid_t pid() const { return pid_; }
  void signal(int number) const;
  // Returns once it is stopped.
  void stop() const;

 private:
  pid_t pid_;
};

// A real daemon, under its keeper, on a private socket. Its end checks that it had not crashed and that it stops
// cleanly.
class Daemon {
 public:
  // `config` is TOML. `prepare` runs in the daemon's process before it starts, to set limits.
  explicit Daemon(const std::string& config = "[pool.default]\ncapacity = '1GiB'\n", std::function<void()> prepare = {},
                  std::vector<std::string> options = {}, std::string path = program("tensord"));
  Daemon(const Daemon&) = delete;
  Daemon& operator=(const Daemon&) = delete;
  ~Daemon();

  [[nodiscard]] std::string socket() const { return folder_ / "tensord.sock"; }
  [[nodiscard]] Client connect() const { return tensord::connect({.socket = socket()}); }
  [[nodiscard]] const TempDir& folder() const { return folder_; }
  [[nodiscard]] std::string log() const { return read_file(folder_ / "log"); }
  Process& keeper() { return *process_; }
  // The keeper's child that serves, or that served last.
  [[nodiscard]] ServingProcess process() const { return ServingProcess(pid()); }
  [[nodiscard]] pid_t pid() const;

  // The first pool's statistics, through a client of its own.
  [[nodiscard]] PoolInfo pool() const { return connect().pools().at(0); }

  // SIGKILL for the process that serves. Returns once it has ended, and the keeper is starting the next.
  void crash() { crash(pid()); }
  void crash(pid_t serving);
  // Returns once the one after a crash() or an upgrade serves.
  void await_successor_of(pid_t before) const;
  void restart();
  // How many the keeper has logged.
  [[nodiscard]] std::size_t deaths() const;
  // For deaths that the test brings about in another way.
  void allow_deaths(std::size_t count) { crashes_ += count; }

  // A full stop: SIGKILL for the keeper too. start() brings up a new one on the same socket.
  void kill();
  void start();

 private:
  TempDir folder_;
  std::function<void()> prepare_;
  std::vector<std::string> options_;
  std::string program_;
  std::optional<Process> process_;
  std::size_t crashes_ = 0;
};

}  // namespace tensord::test
