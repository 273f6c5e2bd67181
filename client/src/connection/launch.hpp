#pragma once

#include <string>

#include "base/time.hpp"

namespace tensord::detail {

// Starts a daemon that outlives this process and ends when it has long held nothing. Returns once it listens, or has
// found that another daemon has the socket.
void launch_daemon(const std::string& socket, Nanos deadline);

}  // namespace tensord::detail
