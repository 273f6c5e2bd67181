// How connections and clients come and go.

#include "base/text.hpp"
#include "daemon/common/log.hpp"
#include "daemon/connections/peer.hpp"
#include "daemon/server.hpp"
#include "wire/request_traits.hpp"

namespace tensord::daemon {

void Server::admit(Fd socket) {
  broker::Peer peer = peer_of_socket(socket.get());
  Connection& connection = add_connection(std::move(socket), std::move(peer));
  const Account& account = account_of(connection.peer);
  try {
    broker_.require_room_for_connection(connection.peer, account.connections.size() - 1, connections_.size() - 1);
  } catch (const Error& error) {
    connection.refuse(error);
  }
}

Account& Server::account_of(const broker::Peer& peer) {
  const auto [entry, is_new] = accounts_.try_emplace(peer.uid);
  if (is_new) entry->second.limits = broker_.limits_of(peer);
  return entry->second;
}

Connection& Server::add_connection(Fd socket, broker::Peer peer) {
  Account& account = account_of(peer);
  auto connection = std::make_unique<Connection>(loop_, readers_, account, std::move(socket), std::move(peer),
                                                 static_cast<Owner&>(*this));
  const Connection* key = connection.get();
  return *connections_.emplace(key, std::move(connection)).first->second;
}

void Server::on_ended(Connection& connection) {
  if (connection.client != 0) {
    clients_.at(connection.client).connection = nullptr;
    broker_.disconnect(std::exchange(connection.client, 0));
    // Calls that stood in line behind its own are due.
    loop_.post([this] { carry_out(); });
  }
  connection.attached = {};
}

void Server::on_spent(Connection& connection) {
  loop_.post([this, key = &connection, uid = connection.peer.uid] {
    connections_.erase(key);
    if (const Account& account = accounts_.at(uid); account.connections.empty() && account.closer.backlog() == 0)
      accounts_.erase(uid);
  });
}

void Server::greet(Connection& connection, const wire::Request& request, std::vector<Fd>& descriptors) {
  const auto* hello = std::get_if<wire::Hello>(&request.call);
  if (hello == nullptr) fail(Code::invalid_argument, "malformed frame: the first request must be a Hello");
  if (hello->version == 0) fail(Code::unsupported, "the Hello has no version; the first is 1");

  broker::ClientId id = 0;
  if (hello->resume) {
    id = broker_.resume_client(connection.peer, hello->secret, monotonic_now());
    if (Connection* earlier = clients_.at(id).connection) earlier->drain();
    catch_up(id);
  } else {
    if (descriptors.empty()) fail(Code::invalid_argument, "a new client's Hello must carry its lifeline");
    if (descriptors.size() < 2) descriptors.emplace_back();
    auto lifeline = std::make_unique<Lifeline>(descriptors[0], descriptors[1]);
    id = broker_.add_client(connection.peer, hello->secret, lifeline->ledger(), monotonic_now());
    adopt(id, std::move(lifeline), descriptors[1]);
    descriptors[0].reset();
  }
  carry_out();
  connect(id, connection);
  connection.send({.id = request.id, .result = broker_.welcome(connection.client)});
  log::debug("client ", connection.client, " is pid ", connection.peer.pid, " ", quote(connection.peer.command));
}

void Server::fork(broker::ClientId parent, const wire::Fork& fork, std::vector<Fd>& descriptors) {
  if (descriptors.size() != 3) {
    fail(Code::invalid_argument, "malformed frame: a Fork must carry a lifeline, a ledger and a connection");
  }
  require_stream_socket(descriptors[2], "child's connection");
  auto lifeline = std::make_unique<Lifeline>(descriptors[0], descriptors[1]);
  broker::ClientId child = 0;
  try {
    child = broker_.fork_client(parent, fork, lifeline->ledger(), monotonic_now());
  } catch (const Error& error) {
    if (error.code() != Code::out_of_memory) throw;
    // At a limit it is the child that is refused. Its parent goes on.
    return add_connection(std::move(descriptors[2]), broker_.state().clients.at(parent).peer).refuse(error);
  }
  adopt(child, std::move(lifeline), descriptors[1]);
  descriptors[0].reset();
  connect(child, add_connection(std::move(descriptors[2]), broker_.state().clients.at(child).peer));
  log::debug("client ", child, " is a child of client ", parent);
}

void Server::adopt(broker::ClientId client, std::unique_ptr<Lifeline> lifeline, const Fd& ledger) {
  try {
    lifeline->watch(loop_, [this, client] { on_lifeline(client); });
    supervisor_.keep(Kept::lifeline, client, lifeline->socket());
    supervisor_.keep(Kept::ledger, client, ledger.get());
  } catch (const Error&) {
    broker_.remove_client(client, monotonic_now());
    carry_out();
    throw;
  }
  clients_[client].lifeline = std::move(lifeline);
}

void Server::connect(broker::ClientId client, Connection& connection) {
  connection.client = client;
  clients_.at(client).connection = &connection;
  connection.use_mailbox(clients_.at(client).lifeline->ledger().header().mailbox, mailboxes_);
  assume_mapped(connection);
}

// One piece of news for each callback, so that a client that floods gets no more turns than any other.
void Server::on_lifeline(broker::ClientId id) {
  if (read_lifeline(id).closed) return end_unless_alive(id);
  clients_.at(id).lifeline->await_news();
}

Lifeline::News Server::read_lifeline(broker::ClientId id) {
  Lifeline& lifeline = *clients_.at(id).lifeline;
  Account& account = account_of(broker_.state().clients.at(id).peer);
  Lifeline::News news = lifeline.peek(account.closer);
  if (news.bytes == 0) return news;
  const std::size_t backlog = account.closer.backlog();
  // A forked child makes itself known this way.
  if (const broker::Peer& known = broker_.state().clients.at(id).peer; news.pid != 0 && news.pid != known.pid) {
    broker::Peer peer = known;
    peer.pid = news.pid;
    broker_.change_peer(id, peer);
  }
  if (news.notice) {
    blame::attempt_or_abort({blame::Suspect::Kind::notice, id, news.notice->id}, [&] {
      handle_notice(id, std::move(*news.notice), news.descriptors);
      account.closer.close(news.descriptors);
      carry_out();
    });
    lifeline.dismiss(news.bytes, account.closer);
  } else {
    // A nudge that comes while the ledger is being read must not be dismissed with these.
    lifeline.dismiss(news.bytes, account.closer);
    broker_.handle_release_signal(id, monotonic_now());
    carry_out();
  }
  if (account.closer_is_stuck() && account.closer.backlog() > backlog) {
    log::warning("ending client ", id, ": it keeps sending descriptors that do not close");
    lifeline.cut(account.closer);
    return {.closed = true};
  }
  return news;
}

// Handles what is on the lifeline now, and says whether the client has ended.
bool Server::catch_up(broker::ClientId id) {
  // More than the socket holds, unless its client has enlarged it or keeps writing.
  constexpr int kMostNews = 1024;
  for (int count = 0; count < kMostNews; ++count) {
    if (const Lifeline::News news = read_lifeline(id); news.bytes == 0) return news.closed;
  }
  return false;
}

void Server::handle_notice(broker::ClientId id, wire::Request notice, std::vector<Fd>& descriptors) {
  if (!may_use_lifeline(notice.call)) return;
  const bool refused = blame::refuses({blame::Suspect::Kind::notice, id, notice.id});
  const bool is_wanted = broker_.take_one_way(id, std::exchange(notice.id, 0)) && !refused;
  const auto* forked = std::get_if<wire::Fork>(&notice.call);
  if (forked == nullptr) {
    if (is_wanted) broker_.handle(id, std::move(notice), monotonic_now());
    return;
  }
  broker_.fork_handled(id, forked->number);
  try {
    if (is_wanted) fork(id, *forked, descriptors);
  } catch (const Error& error) {
    log::warning("refusing a child of pid ", broker_.state().clients.at(id).peer.pid, ": ", error.what());
  }
}

// Its lifeline has closed.
void Server::end_unless_alive(broker::ClientId id) {
  if (!clients_.at(id).lifeline->outlives_socket()) return end_client(id);
  const Nanos now = monotonic_now();
  lingerers_.add(id, now);
  lingering_.set(lingerers_.next_look());
  // It can no longer say when it has released something.
  broker_.handle_release_signal(id, now);
  carry_out();
}

void Server::look_at_lingerers() {
  for (const broker::ClientId id : lingerers_.take_due(monotonic_now())) {
    if (clients_.contains(id)) end_unless_alive(id);
  }
  lingering_.set(lingerers_.next_look());
}

void Server::end_recently_dead(broker::ClientId except) {
  for (const broker::ClientId id : std::set(lingerers_.recent())) {
    const auto client = clients_.find(id);
    // Ending one whose connection is open would serve its requests in the middle of another's.
    if (id == except || client == clients_.end() || client->second.connection != nullptr) continue;
    if (!client->second.lifeline->outlives_socket()) end_client(id);
  }
}

void Server::end_client(broker::ClientId id) {
  lingerers_.remove(id);
  // Its last words may be a Fork, whose child needs the holds that are about to end.
  if (Connection* connection = clients_.at(id).connection) connection->drain();
  const blame::Suspect departure{blame::Suspect::Kind::departure, id};
  if (blame::refuses(departure))
    return log::warning("client ", id, " has ended, but keeps its holds: ending them has crashed the daemon");
  blame::attempt_or_abort(departure, [&] {
    broker_.remove_client(id, monotonic_now());
    clients_.erase(id);
    log::debug("client ", id, " has ended");
    carry_out();
  });
}

}  // namespace tensord::daemon
