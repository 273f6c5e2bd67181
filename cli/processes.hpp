#pragma once

#include <tensord/client.hpp>

#include "cli/report.hpp"

namespace tensord::cli {

// Whether the daemon's pids, which are those of its own PID namespace, mean the same here.
bool shares_our_pids(const Client& client);

// Adds up one daemon's clients by process, and names a Python process by its script. That comes from /proc, which the
// daemon must not read for it: a process can make its reader wait.
class ProcessFinder {
 public:
  explicit ProcessFinder(Client client) : client_(std::move(client)) {}

  Clients group(std::vector<ClientInfo> records);
  // Empty unless the process is known to be Python that runs a file or a module.
  std::string script_of(std::int32_t pid);

 private:
  Client client_;
  std::optional<bool> shares_pids_;
};

}  // namespace tensord::cli
