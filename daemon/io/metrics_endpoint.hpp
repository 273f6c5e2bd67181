#pragma once

#include "daemon/io/address.hpp"
#include "daemon/io/event_loop.hpp"

namespace tensord::daemon {

// Answers GET /metrics over HTTP with Boost.Beast, one request for each connection, on the loop's thread. It keeps a
// few connections, and drops the oldest for a new one, so that those who say nothing cannot shut a scraper out.
class MetricsEndpoint {
 public:
  // Throws if it cannot listen there.
  MetricsEndpoint(EventLoop& loop, const Address& address, std::function<std::string()> render);
  MetricsEndpoint(const MetricsEndpoint&) = delete;
  MetricsEndpoint& operator=(const MetricsEndpoint&) = delete;
  ~MetricsEndpoint();

  // With the port that the system chose, if that was 0.
  [[nodiscard]] std::string url() const;

 private:
  struct State;
  std::shared_ptr<State> state_;
};

}  // namespace tensord::daemon
