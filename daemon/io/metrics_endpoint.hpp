#pragma once

#include <list>

#include "daemon/io/address.hpp"
#include "daemon/io/event_loop.hpp"

namespace tensord::daemon {

// Answers GET /metrics over HTTP, one request for each connection. It keeps a few connections, and drops the oldest for
// a new one, so that those who say nothing cannot shut a scraper out.
class MetricsEndpoint {
 public:
  MetricsEndpoint(EventLoop& loop, const Address& address, std::function<std::string()> render);

  // With the port that the system chose, if that was 0.
  [[nodiscard]] std::string url() const;

 private:
  struct Exchange {
    Fd socket;
    std::unique_ptr<Watch> watch;
    std::string request;
    std::string response;
    std::size_t sent = 0;
  };
  using Handle = std::list<Exchange>::iterator;

  void accept();
  void read(Handle exchange);
  void write(Handle exchange);
  [[nodiscard]] std::string respond(std::string_view request);

  EventLoop& loop_;
  std::function<std::string()> render_;
  Fd listener_;
  Watch listening_;
  Alarm accept_again_;
  std::list<Exchange> exchanges_;
  std::string text_;
  Nanos text_good_until_ = 0;
};

}  // namespace tensord::daemon
