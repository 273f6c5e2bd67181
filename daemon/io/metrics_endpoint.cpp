#include "daemon/io/metrics_endpoint.hpp"

#include <fcntl.h>

#include <array>
#include <boost/asio/io_context.hpp>
#include <boost/asio/ip/tcp.hpp>
#include <boost/beast/http/empty_body.hpp>
#include <boost/beast/http/parser.hpp>
#include <boost/beast/http/string_body.hpp>
#include <boost/beast/http/write.hpp>
#include <deque>

#include "base/fail.hpp"

namespace tensord::daemon {

namespace asio = boost::asio;
namespace http = boost::beast::http;
using boost::system::error_code;

namespace {

constexpr std::size_t kMostExchanges = 8;
constexpr std::size_t kLongestRequest = 8192;

using Acceptor = asio::basic_socket_acceptor<asio::ip::tcp, asio::io_context::executor_type>;
using TcpSocket = asio::basic_stream_socket<asio::ip::tcp, asio::io_context::executor_type>;
using HttpRequest = http::request<http::empty_body>;
using HttpResponse = http::response<http::string_body>;

// One connection. Its socket is closed when it is dropped, and the rest goes with its last handler.
struct Exchange {
  explicit Exchange(TcpSocket accepted) : socket(std::move(accepted)) {}

  TcpSocket socket;
  std::array<char, kLongestRequest> request{};
  std::size_t received = 0;
  HttpResponse response;
};

// Asio does not, and a GPU's driver may start programs.
void close_on_exec(int socket) { ::fcntl(socket, F_SETFD, FD_CLOEXEC); }

// It sets SO_REUSEADDR, so a restarted daemon gets its port back at once.
Acceptor listen_on(EventLoop& loop, const Address& address) {
  try {
    Acceptor acceptor(loop.context(), {asio::ip::make_address(address.ip), address.port});
    close_on_exec(acceptor.native_handle());
    return acceptor;
  } catch (const boost::system::system_error& error) {
    fail_system(cat("cannot serve metrics on ", to_string(address)), error.code().value());
  }
}

// Beast knows only lines that end in CR LF, and would wait for ever for a request that is typed or comes from echo.
bool has_empty_line(std::string_view text) {
  return text.find("\n\r\n") != std::string_view::npos || text.find("\n\n") != std::string_view::npos;
}

// The method and the target of such a request, in the form that Beast knows.
std::string in_strict_form(std::string_view text) {
  const std::string_view line = text.substr(0, text.find_first_of("\r\n"));
  return cat(line.substr(0, line.find(' ', line.find(' ') + 1)), " HTTP/1.0\r\n\r\n");
}

// What is no request at all has an unknown method.
HttpRequest parse_request(std::string_view text) {
  for (const std::string& form : {std::string(text), in_strict_form(text)}) {
    http::request_parser<http::empty_body> parser;
    error_code error;
    parser.put(asio::buffer(form), error);
    if (!error && parser.is_header_done()) return parser.release();
  }
  return {};
}

HttpResponse response_with(http::status status, const std::string& body, bool head_only = false) {
  HttpResponse response(status, 11, head_only ? "" : body);
  response.set(http::field::content_type, "text/plain; version=0.0.4; charset=utf-8");
  response.content_length(body.size());
  response.set(http::field::allow, "GET, HEAD");
  response.set(http::field::connection, "close");
  return response;
}

}  // namespace

struct MetricsEndpoint::State : std::enable_shared_from_this<State> {
  State(EventLoop& loop, const Address& address, std::function<std::string()> render_text)
      : render(std::move(render_text)), acceptor(listen_on(loop, address)), accept_again(loop, [this] { accept(); }) {}

  void accept() {
    acceptor.async_accept([weak = weak_from_this()](const error_code& error, TcpSocket socket) {
      const std::shared_ptr<State> self = weak.lock();
      if (!self) return;
      // It may be out of descriptors.
      if (error) return self->accept_again.set(monotonic_now() + 100 * kMillisecond);
      close_on_exec(socket.native_handle());
      if (self->exchanges.size() == kMostExchanges) self->drop(*self->exchanges.front());
      self->read(self->exchanges.emplace_back(std::make_shared<Exchange>(std::move(socket))));
      self->accept();
    });
  }

  // A handler that goes on with `next`, unless the exchange has failed or been dropped.
  template <class Next>
  auto then(const std::shared_ptr<Exchange>& exchange, const Next& next) {
    return [weak = weak_from_this(), exchange, next](const error_code& error, std::size_t bytes) {
      const std::shared_ptr<State> self = weak.lock();
      if (!self || !exchange->socket.is_open()) return;
      error ? self->drop(*exchange) : next(bytes);
    };
  }

  void read(const std::shared_ptr<Exchange>& exchange) {
    const auto on_bytes = [this, exchange](std::size_t bytes) {
      const std::string_view text(exchange->request.data(), exchange->received += bytes);
      if (has_empty_line(text)) return write(exchange, respond(parse_request(text)));
      if (text.size() < kLongestRequest) return read(exchange);
      write(exchange, response_with(http::status::request_header_fields_too_large, ""));
    };
    exchange->socket.async_read_some(asio::buffer(exchange->request) + exchange->received, then(exchange, on_bytes));
  }

  void write(const std::shared_ptr<Exchange>& exchange, HttpResponse response) {
    exchange->response = std::move(response);
    http::async_write(exchange->socket, exchange->response,
                      then(exchange, [this, exchange](std::size_t /*bytes*/) { drop(*exchange); }));
  }

  void drop(Exchange& exchange) {
    error_code ignored;
    static_cast<void>(exchange.socket.close(ignored));
    std::erase_if(exchanges, [](const auto& other) { return !other->socket.is_open(); });
  }

  HttpResponse respond(const HttpRequest& request) {
    const bool head = request.method() == http::verb::head;
    if (!head && request.method() != http::verb::get)
      return response_with(http::status::method_not_allowed, "Use GET /metrics\n");
    if (request.target().substr(0, request.target().find('?')) != "/metrics")
      return response_with(http::status::not_found, "Use GET /metrics\n", head);
    // Anyone may ask, and the metrics take a walk over every hold: that gets at most a tenth of the loop's time.
    if (const Nanos start = monotonic_now(); start >= rendered_good_until) {
      rendered = render();
      rendered_good_until = start + 10 * (monotonic_now() - start);
    }
    return response_with(http::status::ok, rendered, head);
  }

  const std::function<std::string()> render;
  Acceptor acceptor;
  Alarm accept_again;
  std::deque<std::shared_ptr<Exchange>> exchanges;  // Oldest first.
  std::string rendered;
  Nanos rendered_good_until = 0;
};

MetricsEndpoint::MetricsEndpoint(EventLoop& loop, const Address& address, std::function<std::string()> render)
    : state_(std::make_shared<State>(loop, address, std::move(render))) {
  state_->accept();
}

MetricsEndpoint::~MetricsEndpoint() {
  while (!state_->exchanges.empty()) state_->drop(*state_->exchanges.front());
}

std::string MetricsEndpoint::url() const {
  const asio::ip::tcp::endpoint bound = state_->acceptor.local_endpoint();
  return cat("http://", to_string(Address{bound.address().to_string(), bound.port()}), "/metrics");
}

}  // namespace tensord::daemon
