#pragma once

#include "cli/report.hpp"

namespace tensord::cli {

// Makes a full stop of the daemon, and returns once it has ended. Unless `force`, it refuses while anything would be
// lost. It sends a signal, so the kernel decides who may, and a daemon of any version obeys.
Stopped stop_daemon(const std::string& socket, bool force);

}  // namespace tensord::cli
