#include "daemon/server.hpp"

#include <algorithm>

#include "base/parallel.hpp"
#include "base/text.hpp"
#include "daemon/clients/suspects.hpp"
#include "daemon/common/log.hpp"
#include "daemon/config/reload.hpp"
#include "daemon/restart/recovery.hpp"
#include "wire/request_traits.hpp"

namespace tensord::daemon {
namespace {

// Two at least, so that freeing one segment never holds up committing another.
unsigned worker_count() { return std::clamp(usable_cores(), 2U, 8U); }

// Keeps some for the daemon's own files and for descriptors in transit.
std::uint64_t descriptor_budget(std::size_t pools, const Supervisor& supervisor) {
  const std::uint64_t own = raise_descriptor_limit();
  const std::uint64_t limit = supervisor.has_store() ? std::min(own, supervisor.capacity()) : own;
  const std::uint64_t kept = 48 + pools + limit / 16;
  if (limit <= kept + 8) {
    fail(Code::out_of_memory, limit == own ? "ulimit -n" : "FileDescriptorStoreMax", " is ", limit,
         ", too low for the daemon; raise it");
  }
  return limit - kept;
}

broker::Settings settings_for(const Config& config, const std::vector<Pool>& pools, const Supervisor& supervisor,
                              std::optional<blame::Attempt>& woken, StaleMappings& stale, EventLoop& loop) {
  broker::Settings settings{.daemon_uid = ::geteuid(),
                            .linger = static_cast<Nanos>(config.linger.count()),
                            .descriptors = descriptor_budget(pools.size(), supervisor),
                            .limits = config.limits};
  for (const Pool& pool : pools) {
    settings.pools.push_back(pool.config());
    settings.control_tables.push_back(pool.cells());
  }
  settings.stale_bytes = [&stale](broker::PoolId pool) { return stale.bytes_in(pool); };
  settings.on_woken = [&woken](const broker::Call* call) {
    woken.reset();
    if (call != nullptr) woken.emplace(blame::Suspect{blame::Suspect::Kind::request, call->client, call->id});
  };
  settings.dispose = [&loop](std::shared_ptr<void> garbage) {
    loop.work([garbage = std::move(garbage)]() mutable { garbage.reset(); });
  };
  return settings;
}

}  // namespace

Server::Server(const Config& config, ConfigFile& config_file, const Listener& listener, const SocketPlace& place,
               Supervisor& supervisor, RecoveredState recovered, Nanos idle_exit, std::string default_disk)
    : socket_path_(listener.path()),
      pools_(std::move(recovered.pools)),
      loop_(worker_count()),
      driver_(loop_),
      segments_(loop_, worker_count(), driver_),
      links_(supervisor),
      broker_(settings_for(config, pools_, supervisor, woken_, stale_, loop_)),
      connections_(loop_, broker_, *this, config.spin.count() != 0),
      stale_(broker_, connections_),
      recorder_(loop_, std::move(recovered.journal), std::move(recovered.revisions)),
      provisioner_(loop_, broker_, supervisor, pools_, segments_, links_, connections_, stale_,
                   [this] { committer_.carry_out(); }),
      disks_({loop_, broker_, segments_, [this] { committer_.carry_out(); }}, std::move(default_disk)),
      replies_(broker_, pools_, segments_, links_, connections_, started_),
      memory_(loop_, broker_, segments_, config.linger.count()),
      supervisor_watch_(loop_, supervisor),
      timekeeper_(loop_, broker_, idle_exit, [this] { committer_.carry_out(); }),
      committer_({broker_, links_, recorder_, provisioner_, disks_, replies_, memory_, supervisor_watch_, timekeeper_}),
      clients_(loop_, broker_, supervisor, connections_, committer_),
      importer_(broker_, supervisor, pools_, segments_),
      entrance_(
          loop_, listener, place, supervisor, [this](Fd socket) { clients_.admit(std::move(socket)); },
          [this] {
            recorder_.restore_marks();
            supervisor_watch_.follow_up();
          }),
      reloader_(loop_, config_file, config, [this](const Config& next) { reconfigure(next); }),
      devices_(loop_, {reloader_.config(), supervisor, driver_, pools_, broker_, connections_, recorder_, committer_}),
      metrics_({broker_, committer_, connections_, segments_, supervisor, reloader_}, started_) {
  Recovery({supervisor, pools_, segments_, links_, broker_, committer_, clients_})
      .run(std::move(recovered.state), place.identity(), recovered.restarted);
  disks_.start(config);
  stale_.wake_all();
  config_file.keep(config);
}

// The workers use parts that are destroyed before the loop.
Server::~Server() { loop_.stop_workers(); }

void Server::run() {
  loop_.on_termination([this](int signal) {
    log::info("stopping on signal ", signal);
    loop_.stop();
  });
  for (const Pool& pool : pools_) {
    if (pool.awaits_device()) continue;
    log::info("pool ", quote(pool.config().name), ": ", format_bytes(pool.config().capacity), " of ",
              to_string(pool.config().memory));
  }
  devices_.start();
  const Config& config = reloader_.config();
  if (config.metrics) metrics_.serve_http(loop_, *config.metrics);
  loop_.on_hangup([this] { reloader_.reload(); });
  supervisor_watch_.announce_readiness();
  log::info("serving on ", printable(socket_path_), " as pid ", ::getpid());
  entrance_.open();
  committer_.carry_out();
  loop_.run(config.spin.count(), connections_.mailboxes());
}

void Server::on_request(Connection& connection, wire::Request request, std::vector<Fd>& descriptors) {
  if (connection.client != 0) clients_.before_request(connection.client, request.call);
  const blame::Suspect suspect = suspect_in(connection, request);
  if (blame::refuses(suspect, connection.peer.uid, request.call))
    return refuse_culprit(connection, request, broker_.state());
  const blame::Attempt attempt(suspect);
  if (connection.client == 0) {
    clients_.greet(connection, request, descriptors);
  } else if (const auto* forked = std::get_if<wire::Fork>(&request.call)) {
    clients_.fork(connection.client, *forked, descriptors);
  } else if (request.id == 0 && has_reply(request.call)) {
    // The next such request would be taken for a retry of this one.
    fail(Code::invalid_argument, "malformed frame: a request that has a reply needs an id other than 0");
  } else if (std::holds_alternative<wire::Import>(request.call)) {
    importer_.import(connection, std::move(request), descriptors);
  } else if (std::holds_alternative<wire::GetMetrics>(request.call)) {
    connection.send({.id = request.id, .result = wire::Metrics{metrics_.text_for(connection.peer)}});
  } else {
    memory_.before_request();
    const Nanos now = monotonic_now();
    segments_.note_request(now);
    broker_.handle(connection.client, std::move(request), now);
  }
  committer_.carry_out();
}

void Server::reconfigure(const Config& config) {
  std::vector<broker::PoolConfig> pools;
  for (Pool& pool : pools_) {
    // The pools that the daemon has added for its devices are not in the file.
    if (const PoolSettings* settings = find_pool(config, pool.config().name)) pool.reconfigure(*settings);
    pools.push_back(pool.config());
  }
  const auto linger = static_cast<Nanos>(config.linger.count());
  broker_.reconfigure(pools, config.limits, linger, monotonic_now());
  connections_.update_limits();
  memory_.set_linger(linger);
  committer_.carry_out();
  disks_.reconfigure(config);
}

}  // namespace tensord::daemon
