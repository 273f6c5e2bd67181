#pragma once

#include "daemon/clients/client_registry.hpp"
#include "daemon/clients/importer.hpp"
#include "daemon/commit/committer.hpp"
#include "daemon/devices/device_starter.hpp"
#include "daemon/metrics/metrics_service.hpp"
#include "daemon/reload/reloader.hpp"
#include "daemon/restart/recovered_state.hpp"
#include "daemon/socket/entrance.hpp"
#include "daemon/supervisor/blame.hpp"

namespace tensord::daemon {

// The daemon's parts, wired together around the broker, and the choice of the part that serves a request.
//
// What happens on a socket, a timer or a worker becomes an event of the broker's, whose output the Committer then
// carries out. All of it runs on the thread that calls run().
class Server final : Connection::Owner {
 public:
  // Takes over from the daemon before, if there was one. It stops by itself after `idle_exit` without a client, a name
  // that would be lost or a ticket. `default_disk` is as for the DiskSet.
  Server(const Config& config, ConfigFile& config_file, const Listener& listener, const SocketPlace& place,
         Supervisor& supervisor, RecoveredState recovered, Nanos idle_exit, std::string default_disk);
  Server(const Server&) = delete;
  Server& operator=(const Server&) = delete;
  ~Server();

  // Until SIGTERM or SIGINT. SIGHUP reloads the config.
  void run();

 private:
  void on_request(Connection& connection, wire::Request request, std::vector<Fd>& descriptors) override;
  void on_ended(Connection& connection) override { clients_.on_connection_ended(connection); }
  void on_finished(Connection& connection) override { connections_.remove_later(connection); }
  void reconfigure(const Config& config);

  // Each part uses only those above it, apart from the callbacks that it is given.
  const std::string socket_path_;
  const Nanos started_ = monotonic_now();
  std::vector<Pool> pools_;
  EventLoop loop_;
  JobThread driver_;
  SegmentStore segments_;
  LinkStore links_;
  // For a call that waited, while another's event serves it.
  std::optional<blame::Attempt> woken_;
  broker::Broker broker_;
  ConnectionTable connections_;

  StaleMappings stale_;
  Recorder recorder_;
  Provisioner provisioner_;
  DiskSet disks_;
  ReplySender replies_;
  MemoryMonitor memory_;
  SupervisorWatch supervisor_watch_;
  Timekeeper timekeeper_;
  Committer committer_;

  ClientRegistry clients_;
  Importer importer_;
  Entrance entrance_;
  Reloader reloader_;
  DeviceStarter devices_;
  MetricsService metrics_;
};

}  // namespace tensord::daemon
