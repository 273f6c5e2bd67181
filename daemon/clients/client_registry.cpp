#include "daemon/clients/client_registry.hpp"

#include <algorithm>
#include <cassert>

#include "base/text.hpp"
#include "daemon/common/log.hpp"
#include "daemon/connections/peer.hpp"
#include "daemon/supervisor/blame.hpp"
#include "wire/limits.hpp"
#include "wire/request_traits.hpp"

namespace tensord::daemon {

ClientRegistry::ClientRegistry(EventLoop& loop, broker::Broker& broker, const Supervisor& supervisor,
                               ConnectionTable& connections, Committer& committer)
    : loop_(loop),
      broker_(broker),
      supervisor_(supervisor),
      connections_(connections),
      committer_(committer),
      next_look_(loop, [this] { look_at_lingerers(); }) {}

void ClientRegistry::admit(Fd socket) {
  broker::Peer peer = peer_of_socket(socket.get());
  Connection& connection = connections_.add(std::move(socket), std::move(peer));
  const std::size_t of_user = connections_.account_of(connection.peer).connections.size();
  try {
    broker_.admit_connection(connection.peer, of_user - 1, connections_.size() - 1, monotonic_now());
  } catch (const Error& error) {
    connection.refuse(error);
  }
  committer_.carry_out();
}

void ClientRegistry::greet(Connection& connection, const wire::Request& request, std::vector<Fd>& descriptors) {
  const auto* hello = std::get_if<wire::Hello>(&request.call);
  if (hello == nullptr) fail(Code::invalid_argument, "malformed frame: the first request must be a Hello");
  if (hello->version == 0) fail(Code::unsupported, "the Hello has no version; the first is 1");

  broker::ClientId id = 0;
  if (hello->resume) {
    id = broker_.resume_client(connection.peer, hello->secret, monotonic_now());
    if (Connection* earlier = connections_.of(id)) earlier->drain();
    catch_up(id);
  } else {
    if (descriptors.empty()) fail(Code::invalid_argument, "a new client's Hello must carry its lifeline");
    if (descriptors.size() < 2) descriptors.emplace_back();
    auto lifeline = std::make_unique<Lifeline>(descriptors[0], descriptors[1]);
    id = broker_.add_client(connection.peer, hello->secret, lifeline->ledger(), monotonic_now(),
                            std::ranges::count(hello->features, wire::kSparse) != 0);
    adopt(id, std::move(lifeline), descriptors[1]);
    descriptors[0].reset();
  }
  committer_.carry_out();
  connect(id, connection);
  if (broker_.awaits_pools() && std::ranges::count(hello->features, wire::kLatePools) == 0) {
    connection.unanswered_hello = request.id;
  } else {
    connection.send({.id = request.id, .result = broker_.welcome(connection.client)});
  }
  log::debug("client ", connection.client, " is pid ", connection.peer.pid, " ", quote(connection.peer.command));
}

void ClientRegistry::fork(broker::ClientId parent, const wire::Fork& fork, std::vector<Fd>& descriptors) {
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
    return connections_.add(std::move(descriptors[2]), broker_.state().clients.at(parent).peer).refuse(error);
  }
  adopt(child, std::move(lifeline), descriptors[1]);
  descriptors[0].reset();
  connect(child, connections_.add(std::move(descriptors[2]), broker_.state().clients.at(child).peer));
  log::debug("client ", child, " is a child of client ", parent);
  if (!is_forking(child)) return;
  for (const broker::ClientId id : {parent, child}) {
    if (Connection* connection = connections_.of(id)) connection->pause();
  }
  loop_.post([this, parent, child] { continue_fork(parent, child); });
}

// A parent with many holds takes many events, and others are served in between.
void ClientRegistry::continue_fork(broker::ClientId parent, broker::ClientId child) {
  if (broker_.state().forks.contains(child)) {
    broker_.continue_fork(child, monotonic_now());
    committer_.carry_out();
    return loop_.post([this, parent, child] { continue_fork(parent, child); });
  }
  for (const broker::ClientId id : {child, parent}) {
    if (!lifelines_.contains(id)) continue;
    if (catch_up(id)) {
      end_unless_alive(id);
    } else if (!is_forking(id)) {
      lifelines_.at(id)->await_news();
    }
    // It may have begun its next fork.
    if (Connection* connection = connections_.of(id); connection != nullptr && !is_forking(id)) connection->resume();
  }
}

void ClientRegistry::on_connection_ended(Connection& connection) {
  const broker::ClientId id = connection.client;
  if (id == 0) return;
  connections_.unbind(connection);
  broker_.disconnect(id);
  // Calls that stood in line behind its own are due.
  loop_.post([this] { committer_.carry_out(); });
}

void ClientRegistry::before_request(broker::ClientId id, const wire::Call& call) {
  if (!lingerers_.recent().empty()) end_recently_dead(id);
  // What it has written to its lifeline comes before a one-way request on its connection.
  if (!has_reply(call)) catch_up(id);
}

shared::Ledger ClientRegistry::take_over(broker::ClientId id, const Fd& socket, Fd& ledger) {
  Lifeline& lifeline = *(lifelines_[id] = std::make_unique<Lifeline>(socket, ledger));
  lifeline.watch(loop_, [this, id] { on_lifeline(id); });
  return lifeline.ledger();
}

void ClientRegistry::catch_up_with_all() {
  std::vector<broker::ClientId> known;
  known.reserve(lifelines_.size());
  for (const auto& [id, lifeline] : lifelines_) known.push_back(id);
  for (const broker::ClientId id : known) {
    if (catch_up(id)) end_unless_alive(id);
  }
  assert(lifelines_.size() == broker_.state().clients.size());
}

void ClientRegistry::adopt(broker::ClientId id, std::unique_ptr<Lifeline> lifeline, const Fd& ledger) {
  assert(!lifelines_.contains(id));
  try {
    lifeline->watch(loop_, [this, id] { on_lifeline(id); });
    supervisor_.keep(Kept::lifeline, id, lifeline->socket());
    supervisor_.keep(Kept::ledger, id, ledger.get());
  } catch (const Error&) {
    broker_.remove_client(id, monotonic_now());
    committer_.carry_out();
    throw;
  }
  lifelines_[id] = std::move(lifeline);
}

void ClientRegistry::connect(broker::ClientId id, Connection& connection) {
  connections_.bind(connection, id, lifelines_.at(id)->ledger().header().mailbox);
}

// One piece of news for each callback, so that a client that floods gets no more turns than any other.
void ClientRegistry::on_lifeline(broker::ClientId id) {
  if (read_lifeline(id).closed) return end_unless_alive(id);
  if (!is_forking(id)) lifelines_.at(id)->await_news();
}

Lifeline::News ClientRegistry::read_lifeline(broker::ClientId id) {
  if (is_forking(id)) return {};
  Lifeline& lifeline = *lifelines_.at(id);
  Account& account = connections_.account_of(broker_.state().clients.at(id).peer);
  Lifeline::News news = lifeline.peek(account.closer);
  if (news.bytes == 0) return news;
  const std::size_t backlog = account.closer.backlog();
  // A forked child makes itself known this way.
  if (const broker::Peer& known = broker_.state().clients.at(id).peer; news.pid != 0 && news.pid != known.pid) {
    broker::Peer peer = known;
    peer.pid = news.pid;
    broker_.change_peer(id, peer);
  }
  if (news.request) {
    blame::attempt_or_abort({blame::Suspect::Kind::one_way_on_lifeline, id, news.request->id}, [&] {
      handle_one_way(id, std::move(*news.request), news.descriptors);
      account.closer.close(news.descriptors);
      committer_.carry_out();
    });
    // The Fork stays until it is finished, so that the next daemon would tell its parent so.
    if (is_forking(id)) return {};
    lifeline.dismiss(news.bytes, account.closer);
  } else {
    // A release signal that comes while the ledger is being read must not be dismissed with these.
    lifeline.dismiss(news.bytes, account.closer);
    broker_.handle_release_signal(id, monotonic_now());
    committer_.carry_out();
  }
  if (account.closer_is_stuck() && account.closer.backlog() > backlog) {
    log::warning("ending client ", id, ": it keeps sending descriptors that do not close");
    lifeline.cut(account.closer);
    return {.closed = true};
  }
  return news;
}

// Handles what is on the lifeline now, and says whether the client has ended.
bool ClientRegistry::catch_up(broker::ClientId id) {
  // More than the socket holds, unless its client has enlarged it or keeps writing.
  constexpr int kMostNews = 1024;
  for (int count = 0; count < kMostNews; ++count) {
    if (const Lifeline::News news = read_lifeline(id); news.bytes == 0) return news.closed;
  }
  return false;
}

void ClientRegistry::handle_one_way(broker::ClientId id, wire::Request request, std::vector<Fd>& descriptors) {
  if (!may_use_lifeline(request.call)) return;
  const bool refused = blame::refuses({blame::Suspect::Kind::one_way_on_lifeline, id, request.id});
  const bool is_wanted = broker_.take_one_way(id, std::exchange(request.id, 0)) && !refused;
  const auto* forked = std::get_if<wire::Fork>(&request.call);
  if (forked == nullptr) {
    if (is_wanted) broker_.handle(id, std::move(request), monotonic_now());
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
void ClientRegistry::end_unless_alive(broker::ClientId id) {
  if (!lifelines_.at(id)->outlives_socket()) return end_client(id);
  const Nanos now = monotonic_now();
  lingerers_.add(id, now);
  next_look_.set(lingerers_.next_look());
  // It can no longer say when it has released something.
  broker_.handle_release_signal(id, now);
  committer_.carry_out();
}

void ClientRegistry::look_at_lingerers() {
  for (const broker::ClientId id : lingerers_.take_due(monotonic_now())) {
    if (lifelines_.contains(id)) end_unless_alive(id);
  }
  next_look_.set(lingerers_.next_look());
}

void ClientRegistry::end_recently_dead(broker::ClientId except) {
  for (const broker::ClientId id : std::set(lingerers_.recent())) {
    // Ending one whose connection is open would serve its requests in the middle of another's.
    if (id == except || !lifelines_.contains(id) || connections_.of(id) != nullptr) continue;
    if (!lifelines_.at(id)->outlives_socket()) end_client(id);
  }
}

void ClientRegistry::end_client(broker::ClientId id) {
  lingerers_.remove(id);
  // Its last request may be a Fork, whose child needs the holds that are about to end.
  if (Connection* connection = connections_.of(id)) connection->drain();
  const blame::Suspect departure{blame::Suspect::Kind::departure, id};
  if (blame::refuses(departure))
    return log::warning("client ", id, " has ended, but keeps its holds: ending them has crashed the daemon");
  blame::attempt_or_abort(departure, [&] {
    if (broker_.end_some_holds(id, monotonic_now())) {
      committer_.carry_out();
      return loop_.post([this, id] {
        if (lifelines_.contains(id)) end_client(id);
      });
    }
    broker_.remove_client(id, monotonic_now());
    // A connection would go on using the mailbox in its ledger.
    assert(connections_.of(id) == nullptr);
    lifelines_.erase(id);
    log::debug("client ", id, " has ended");
    committer_.carry_out();
  });
}

}  // namespace tensord::daemon
