#pragma once

#include <cstdint>
#include <string>

namespace tensord::daemon {

// A TCP address to listen on.
struct Address {
  std::string ip;  // In its usual spelling, without brackets.
  std::uint16_t port = 0;

  bool operator==(const Address&) const = default;
};

// "127.0.0.1:9464", "[::1]:9464", or "localhost:9464" and "9464", which mean the first. No name is looked up.
Address parse_address(const std::string& text);
std::string to_string(const Address& address);

}  // namespace tensord::daemon
