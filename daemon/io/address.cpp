#include "daemon/io/address.hpp"

#include <netdb.h>

#include <array>
#include <charconv>
#include <cstring>

#include "base/fail.hpp"
#include "base/text.hpp"

namespace tensord::daemon {

Address parse_address(const std::string& text) {
  const std::size_t colon = text.rfind(':');
  std::string host = colon == std::string::npos ? "localhost" : text.substr(0, colon);
  const std::string port = text.substr(colon + 1);
  if (host == "localhost") host = "127.0.0.1";
  const bool bracketed = host.starts_with('[') && host.ends_with(']');
  if (bracketed) host = host.substr(1, host.size() - 2);

  // getaddrinfo would wrap a port that is too large, and take "0" for every interface.
  std::uint16_t number = 0;
  const auto [end, error] = std::from_chars(port.data(), port.data() + port.size(), number);
  const addrinfo hints{.ai_flags = AI_NUMERICHOST | AI_NUMERICSERV, .ai_family = bracketed ? AF_INET6 : AF_INET};
  addrinfo* found = nullptr;
  if (error != std::errc() || *end != '\0' || (!bracketed && host.find('.') == std::string::npos) ||
      ::getaddrinfo(host.c_str(), port.c_str(), &hints, &found) != 0) {
    fail(Code::invalid_argument, quote(text),
         R"( is not an IP address and a port; write "127.0.0.1:9464", or "0.0.0.0:9464" for every interface)");
  }
  Address address{.size = found->ai_addrlen};
  std::memcpy(&address.storage, found->ai_addr, found->ai_addrlen);
  ::freeaddrinfo(found);
  return address;
}

std::string to_string(const Address& address) {
  std::array<char, NI_MAXHOST> host{};
  std::array<char, NI_MAXSERV> port{};
  ::getnameinfo(reinterpret_cast<const sockaddr*>(&address.storage), address.size, host.data(), host.size(),
                port.data(), port.size(), NI_NUMERICHOST | NI_NUMERICSERV);
  const bool bracketed = address.storage.ss_family == AF_INET6;
  return cat(bracketed ? "[" : "", host.data(), bracketed ? "]:" : ":", port.data());
}

}  // namespace tensord::daemon
