#include "daemon/io/metrics_endpoint.hpp"

#include <array>

#include "base/fail.hpp"

namespace tensord::daemon {
namespace {

constexpr std::size_t kMostExchanges = 8;
constexpr std::size_t kLongestRequest = 8192;

Fd listen_on(const Address& address) {
  Fd socket(::socket(address.storage.ss_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
  // So that a restarted daemon gets its port back at once.
  const int on = 1;
  if (!socket || ::setsockopt(socket.get(), SOL_SOCKET, SO_REUSEADDR, &on, sizeof on) != 0 ||
      ::bind(socket.get(), reinterpret_cast<const sockaddr*>(&address.storage), address.size) != 0 ||
      ::listen(socket.get(), SOMAXCONN) != 0) {
    const int error = errno;
    fail_system(cat("cannot serve metrics on ", to_string(address)), error);
  }
  return socket;
}

std::string response_with(std::string_view status, std::string_view body, bool head_only = false) {
  return cat("HTTP/1.1 ", status,
             "\r\nContent-Type: text/plain; version=0.0.4; charset=utf-8\r\nContent-Length: ", body.size(),
             "\r\nAllow: GET, HEAD\r\nConnection: close\r\n\r\n", head_only ? "" : body);
}

}  // namespace

MetricsEndpoint::MetricsEndpoint(EventLoop& loop, const Address& address, std::function<std::string()> render)
    : loop_(loop),
      render_(std::move(render)),
      listener_(listen_on(address)),
      listening_(loop, listener_.get(), [this] { accept(); }),
      accept_again_(loop, [this] { accept(); }) {
  listening_.await_readable();
}

std::string MetricsEndpoint::url() const {
  Address bound{.size = sizeof(sockaddr_storage)};
  ::getsockname(listener_.get(), reinterpret_cast<sockaddr*>(&bound.storage), &bound.size);
  return cat("http://", to_string(bound), "/metrics");
}

void MetricsEndpoint::accept() {
  Fd socket(::accept4(listener_.get(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK));
  if (!socket && errno != EAGAIN) return accept_again_.set(monotonic_now() + 100 * kMillisecond);
  listening_.await_readable();
  if (!socket) return;
  if (exchanges_.size() == kMostExchanges) exchanges_.pop_front();
  const auto exchange = exchanges_.insert(exchanges_.end(), {std::move(socket)});
  try {
    exchange->watch = std::make_unique<Watch>(
        loop_, exchange->socket.get(), [this, exchange] { read(exchange); }, [this, exchange] { write(exchange); });
  } catch (const Error&) {
    exchanges_.erase(exchange);
    return;
  }
  read(exchange);
}

void MetricsEndpoint::read(Handle exchange) {
  std::array<char, kLongestRequest> bytes;
  const ssize_t count = ::recv(exchange->socket.get(), bytes.data(), bytes.size(), 0);
  if (count == 0 || (count < 0 && errno != EAGAIN)) return static_cast<void>(exchanges_.erase(exchange));
  if (count > 0) exchange->request.append(bytes.data(), count);
  exchange->response = respond(exchange->request);
  if (exchange->response.empty()) return exchange->watch->await_readable();
  write(exchange);
}

void MetricsEndpoint::write(Handle exchange) {
  const std::string_view rest = std::string_view(exchange->response).substr(exchange->sent);
  const ssize_t count = ::send(exchange->socket.get(), rest.data(), rest.size(), MSG_NOSIGNAL);
  if (count > 0) exchange->sent += count;
  if (count < 0 ? errno == EAGAIN : exchange->sent < exchange->response.size())
    return exchange->watch->await_writable();
  exchanges_.erase(exchange);
}

// Nothing while the request is unfinished.
std::string MetricsEndpoint::respond(std::string_view request) {
  if (request.find("\n\r\n") == std::string_view::npos && request.find("\n\n") == std::string_view::npos) {
    return request.size() < kLongestRequest ? "" : response_with("431 Request Header Fields Too Large", "");
  }
  const bool head = request.starts_with("HEAD ");
  if (!head && !request.starts_with("GET ")) return response_with("405 Method Not Allowed", "Use GET /metrics\n");
  request.remove_prefix(request.find(' ') + 1);
  if (request.substr(0, request.find_first_of(" ?\r\n")) != "/metrics") {
    return response_with("404 Not Found", "Use GET /metrics\n", head);
  }
  // Anyone may ask, and the figures take a walk over every hold: that gets at most a tenth of the loop's time.
  if (const Nanos start = monotonic_now(); start >= text_good_until_) {
    text_ = render_();
    text_good_until_ = start + 10 * (monotonic_now() - start);
  }
  return response_with("200 OK", text_, head);
}

}  // namespace tensord::daemon
