#pragma once

#include <string>

namespace tensord::wire {

inline constexpr const char* kSystemSocket = "/run/tensord/tensord.sock";

// TENSORD_SOCKET, or empty.
std::string socket_from_environment();

// Where this user's own daemon listens: under XDG_RUNTIME_DIR, else under /tmp.
std::string user_socket_path();
// The same, to be used. It makes the folder, and throws if someone else could have put a socket into it.
std::string user_socket();

}  // namespace tensord::wire
