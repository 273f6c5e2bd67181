#pragma once

#include <map>
#include <optional>
#include <string>

#include "base/time.hpp"
#include "broker/metrics_snapshot.hpp"

namespace tensord::daemon {

// What the daemon knows of itself, beside the broker's metrics.
struct DaemonMetrics {
  // What one user's connections take.
  struct User {
    std::uint64_t connections = 0;
    std::uint64_t unread_descriptors = 0;
    std::uint64_t queued_bytes = 0;
  };

  Nanos uptime = 0;
  bool survives_restart = false;
  bool reload_failed = false;
  std::optional<std::uint64_t> memory_headroom;
  std::map<broker::Uid, User> users;
};

// The metrics in Prometheus's text format. Users' text in labels is escaped.
std::string render_metrics(const broker::MetricsSnapshot& snapshot, const DaemonMetrics& daemon);

}  // namespace tensord::daemon
