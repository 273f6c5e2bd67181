#include "daemon/io/address.hpp"

#include <boost/asio/io_context.hpp>
#include <boost/asio/ip/tcp.hpp>
#include <charconv>

#include "base/fail.hpp"
#include "base/text.hpp"

namespace tensord::daemon {
namespace {

// Empty if the text is not one. Unlike make_address(), the resolver takes "127.1" and refuses an unknown interface.
std::string read_ip(const std::string& text, bool is_v6) {
  using boost::asio::ip::tcp;
  // It would take "" for the loopback interface, and "0" for every interface.
  if (text.find(is_v6 ? ':' : '.') == std::string::npos) return "";
  boost::asio::io_context context;
  boost::system::error_code error;
  const tcp::resolver::results_type found =
      tcp::resolver(context).resolve(is_v6 ? tcp::v6() : tcp::v4(), text, "", tcp::resolver::numeric_host, error);
  return error ? "" : found.begin()->endpoint().address().to_string();
}

}  // namespace

Address parse_address(const std::string& text) {
  const std::size_t colon = text.rfind(':');
  const std::string host = colon == std::string::npos ? "localhost" : text.substr(0, colon);
  const std::string port = text.substr(colon + 1);
  const bool bracketed = host.starts_with('[') && host.ends_with(']');

  Address address{host == "localhost" ? "127.0.0.1"
                                      : read_ip(bracketed ? host.substr(1, host.size() - 2) : host, bracketed)};
  const auto [end, error] = std::from_chars(port.data(), port.data() + port.size(), address.port);
  if (address.ip.empty() || error != std::errc() || *end != '\0') {
    fail(Code::invalid_argument, quote(text),
         R"( is not an IP address and a port; write "127.0.0.1:9464", or "0.0.0.0:9464" for every interface)");
  }
  return address;
}

std::string to_string(const Address& address) {
  const bool is_v6 = address.ip.find(':') != std::string::npos;
  return cat(is_v6 ? "[" : "", address.ip, is_v6 ? "]:" : ":", address.port);
}

}  // namespace tensord::daemon
