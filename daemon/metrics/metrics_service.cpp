#include "daemon/metrics/metrics_service.hpp"

#include "daemon/common/log.hpp"
#include "daemon/metrics/exposition.hpp"

namespace tensord::daemon {

void MetricsService::serve_http(EventLoop& loop, const Address& address) {
  try {
    // HTTP has no user, so it shows what root sees.
    endpoint_.emplace(loop, address, [this] { return text_for({}); });
    log::info("metrics are at ", endpoint_->url());
  } catch (const Error& error) {
    // A port that someone took during a restart must not cost the daemon's contents.
    log::at(log::Level::error, error.what(), "; going on without");
  }
}

std::string MetricsService::text_for(const broker::Peer& asker) {
  const Nanos now = monotonic_now();
  const broker::MetricsSnapshot snapshot = parts_.broker.metrics(asker, now);
  parts_.committer.carry_out();

  DaemonMetrics daemon{.uptime = now - started_,
                       .survives_restart = parts_.supervisor.has_store(),
                       .reload_failed = parts_.reloader.last_reload_failed(),
                       .memory_headroom = parts_.segments.headroom()};
  for (const auto& user : snapshot.users) {
    Account* account = parts_.connections.find_account(user.uid);
    if (account == nullptr) continue;
    forget_read_descriptors(*account);
    daemon.users[user.uid] = {account->connections.size(), account->descriptors, account->bytes};
  }
  return render_metrics(snapshot, daemon);
}

}  // namespace tensord::daemon
