#pragma once

#include <tensord/client.hpp>

namespace tensord::cli {

struct DaemonSocket {
  std::string path;
  // No daemon is running, and connect() would start the user's own there.
  bool on_demand = false;
};

// Where connect() would look, given --socket or nothing.
DaemonSocket find_socket(const std::string& given);

// Like connect(), but it starts the user's own daemon only if that has persistent names.
Client connect_to_names(const std::string& given);
// It starts none.
Client connect_to_running(const std::string& given);

}  // namespace tensord::cli
