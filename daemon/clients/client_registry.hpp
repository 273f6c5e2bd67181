#pragma once

#include <memory>
#include <unordered_map>

#include "daemon/clients/lifeline.hpp"
#include "daemon/clients/lingerers.hpp"
#include "daemon/commit/committer.hpp"

namespace tensord::daemon {

// Follows each client from its Hello or its fork to its end. It owns the clients' lifelines and ledgers, and turns what
// happens on them into the broker's events.
//
// A client's descriptors are in the store before the journal names the client, and a one-way request stays on its
// lifeline until its records are in the journal. For the loop's thread.
class ClientRegistry {
 public:
  ClientRegistry(EventLoop& loop, broker::Broker& broker, const Supervisor& supervisor, ConnectionTable& connections,
                 Committer& committer);

  // For a socket that has just been accepted. Past a limit, it says why and hangs up.
  void admit(Fd socket);
  // Handles a connection's first request, which makes a client or resumes one. Throws if it is refused.
  void greet(Connection& connection, const wire::Request& request, std::vector<Fd>& descriptors);
  // Makes the child's client. Throws if the request is malformed.
  void fork(broker::ClientId parent, const wire::Fork& fork, std::vector<Fd>& descriptors);
  // Its client keeps its holds, and may connect again.
  void on_connection_ended(Connection& connection);
  // Handles what must not be overtaken by this request of a client.
  void before_request(broker::ClientId id, const wire::Call& call);

  // Takes over a client of the daemon before, and returns its ledger.
  shared::Ledger take_over(broker::ClientId id, const Fd& socket, Fd& ledger);
  // Handles what those clients have written while no daemon ran, and ends the ones that have died.
  void catch_up_with_all();

 private:
  void adopt(broker::ClientId id, std::unique_ptr<Lifeline> lifeline, const Fd& ledger);
  void connect(broker::ClientId id, Connection& connection);

  void continue_fork(broker::ClientId parent, broker::ClientId child);
  [[nodiscard]] bool is_forking(broker::ClientId id) const { return broker_.unfinished_fork_with(id) != 0; }

  void on_lifeline(broker::ClientId id);
  Lifeline::News read_lifeline(broker::ClientId id);
  bool catch_up(broker::ClientId id);
  void handle_one_way(broker::ClientId id, wire::Request request, std::vector<Fd>& descriptors);

  void end_unless_alive(broker::ClientId id);
  void look_at_lingerers();
  void end_recently_dead(broker::ClientId except);
  void end_client(broker::ClientId id);

  EventLoop& loop_;
  broker::Broker& broker_;
  const Supervisor& supervisor_;
  ConnectionTable& connections_;
  Committer& committer_;
  std::unordered_map<broker::ClientId, std::unique_ptr<Lifeline>> lifelines_;
  Lingerers lingerers_;
  Alarm next_look_;
};

}  // namespace tensord::daemon
