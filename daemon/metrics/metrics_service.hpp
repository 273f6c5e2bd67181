#pragma once

#include <optional>

#include "daemon/commit/committer.hpp"
#include "daemon/io/metrics_endpoint.hpp"
#include "daemon/reload/reloader.hpp"

namespace tensord::daemon {

// Gathers the metrics from the broker and the daemon's other parts, for a client that asks and for the HTTP endpoint.
// For the loop's thread.
class MetricsService {
 public:
  struct Parts {
    broker::Broker& broker;
    Committer& committer;
    ConnectionTable& connections;
    const SegmentStore& segments;
    const Supervisor& supervisor;
    const Reloader& reloader;
  };
  // `started` is when the daemon began, for its uptime.
  MetricsService(const Parts& parts, Nanos started) : parts_(parts), started_(started) {}

  // If it cannot listen there, it logs why, and the daemon goes on without.
  void serve_http(EventLoop& loop, const Address& address);
  // What this user may see.
  std::string text_for(const broker::Peer& asker);

 private:
  Parts parts_;
  Nanos started_;
  std::optional<MetricsEndpoint> endpoint_;
};

}  // namespace tensord::daemon
