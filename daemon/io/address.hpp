#pragma once

#include <sys/socket.h>

#include <string>

namespace tensord::daemon {

// A TCP address to listen on.
struct Address {
  sockaddr_storage storage{};
  socklen_t size = 0;
};

// "127.0.0.1:9464", "[::1]:9464", or "localhost:9464" and "9464", which mean the first. No name is looked up.
Address parse_address(const std::string& text);
std::string to_string(const Address& address);

}  // namespace tensord::daemon
