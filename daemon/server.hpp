#pragma once

#include "broker/broker.hpp"
#include "daemon/clients/lifeline.hpp"
#include "daemon/clients/lingerers.hpp"
#include "daemon/connections/connection.hpp"
#include "daemon/io/metrics_endpoint.hpp"
#include "daemon/memory/heap.hpp"
#include "daemon/memory/link_store.hpp"
#include "daemon/memory/pool.hpp"
#include "daemon/memory/segment_store.hpp"
#include "daemon/reload/config_file.hpp"
#include "daemon/restart/inheritance.hpp"
#include "daemon/socket/entrance.hpp"
#include "daemon/supervisor/blame.hpp"

namespace tensord::daemon {

// Turns what happens on sockets, timers and workers into the broker's events, and carries out the broker's output.
class Server final : Connection::Owner {
 public:
  // It stops by itself after `idle_exit` without a client, a name or a ticket.
  Server(const Config& config, ConfigFile& config_file, const Listener& listener, const SocketPlace& place,
         Supervisor& supervisor, Inheritance inheritance, Nanos idle_exit);
  Server(const Server&) = delete;
  Server& operator=(const Server&) = delete;
  ~Server();

  // Until SIGTERM or SIGINT. SIGHUP reloads the config.
  void run();

 private:
  struct Client {
    std::unique_ptr<Lifeline> lifeline;
    Connection* connection = nullptr;
  };

  // server.cpp
  void on_alarm();
  void on_request(Connection& connection, wire::Request request, std::vector<Fd>& descriptors) override;
  void refuse_culprit(Connection& connection, const wire::Request& request);
  void carry_out();
  void act_on(const broker::Record& record);
  void on_segment(broker::SegmentId id, std::optional<wire::Failure> failure);
  void watch_memory(std::uint64_t grown);
  void trim_heap();

  // recovery.cpp
  void recover(broker::State state, bool restarted);
  std::set<broker::SegmentId> recover_segments(const broker::State& state);
  void write_down(const std::vector<broker::Record>& records);
  void beat();
  void await_keeper();
  void on_room_at_keeper();

  // sessions.cpp
  void admit(Fd socket);
  Connection& add_connection(Fd socket, broker::Peer peer);
  Account& account_of(const broker::Peer& peer);
  void on_ended(Connection& connection) override;
  void on_spent(Connection& connection) override;
  void greet(Connection& connection, const wire::Request& request, std::vector<Fd>& descriptors);
  void fork(broker::ClientId parent, const wire::Fork& fork, std::vector<Fd>& descriptors);
  void adopt(broker::ClientId client, std::unique_ptr<Lifeline> lifeline, const Fd& ledger);
  void connect(broker::ClientId client, Connection& connection);
  void on_lifeline(broker::ClientId id);
  Lifeline::News read_lifeline(broker::ClientId id);
  bool catch_up(broker::ClientId id);
  void handle_notice(broker::ClientId id, wire::Request notice, std::vector<Fd>& descriptors);
  void end_unless_alive(broker::ClientId id);
  void look_at_lingerers();
  void end_recently_dead(broker::ClientId except);
  void end_client(broker::ClientId id);

  // metrics.cpp
  void serve_metrics();
  std::string metrics(const broker::Peer& asker);

  // reload.cpp
  void reload();
  void reconfigure(const Config& config);

  // imports.cpp
  void import(Connection& connection, wire::Request request, std::vector<Fd>& descriptors);

  // replies.cpp
  void deliver(broker::Answer answer);
  void attach(Connection& connection, const wire::Grant& grant, bool again, wire::Reply& reply,
              std::vector<Fd>& descriptors);
  void assume_mapped(Connection& connection);
  void attach_link(wire::Reply& reply, std::vector<Fd>& descriptors);
  void announce_retirement(broker::SegmentId segment);

  Config config_;
  ConfigFile& config_file_;
  const Listener& listener_;
  const SocketPlace& place_;
  Supervisor& supervisor_;
  std::optional<journal::Journal> journal_;
  RevisionMarks revisions_;
  Nanos spin_;
  Nanos idle_exit_;
  Nanos started_ = monotonic_now();
  Nanos idle_since_ = started_;
  std::vector<Pool> pools_;
  EventLoop loop_;
  SegmentStore segments_;
  LinkStore links_;
  broker::Broker broker_;
  // For a call that waited, while another's event serves it.
  std::optional<blame::Attempt> woken_;
  Entrance entrance_;
  Alarm alarm_;
  std::optional<Watch> keeper_watch_;
  HeapTrimmer heap_;
  Alarm trim_heap_;
  Alarm heartbeat_;
  std::optional<MetricsEndpoint> metrics_endpoint_;
  Lingerers lingerers_;
  Alarm lingering_{loop_, [this] { look_at_lingerers(); }};
  ReaderWatch readers_{loop_};
  MailboxWatch mailboxes_{spin_};
  std::map<broker::Uid, Account> accounts_;
  std::map<const Connection*, std::unique_ptr<Connection>> connections_;
  std::unordered_map<broker::ClientId, Client> clients_;
  std::uint64_t grown_since_check_ = 0;
  bool short_of_memory_ = false;
  unsigned reloads_wanted_ = 0;
  bool reload_failed_ = false;
};

}  // namespace tensord::daemon
