#pragma once

#include "broker/state/records.hpp"

namespace tensord::daemon {

// Who connected this socket.
broker::Peer peer_of_socket(int socket);

// A process's short name, or nothing if it cannot be seen from here.
std::string command_of(std::int32_t pid);

}  // namespace tensord::daemon
