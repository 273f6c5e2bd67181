#include "daemon/connections/connection_table.hpp"

#include <cassert>

namespace tensord::daemon {

ConnectionTable::ConnectionTable(EventLoop& loop, const broker::Broker& broker, Connection::Owner& owner, bool polls)
    : loop_(loop), broker_(broker), owner_(owner), readers_(loop), mailboxes_(polls) {}

Connection& ConnectionTable::add(Fd socket, broker::Peer peer) {
  Account& account = account_of(peer);
  auto connection = std::make_unique<Connection>(loop_, readers_, account, std::move(socket), std::move(peer), owner_);
  const Connection* key = connection.get();
  return *connections_.emplace(key, std::move(connection)).first->second;
}

void ConnectionTable::remove_later(Connection& connection) {
  assert(connection.client == 0);
  loop_.post([this, key = &connection, uid = connection.peer.uid] {
    connections_.erase(key);
    if (const Account& account = accounts_.at(uid); account.connections.empty() && account.closer.backlog() == 0)
      accounts_.erase(uid);
  });
}

void ConnectionTable::bind(Connection& connection, broker::ClientId client, shared::Mailbox& mailbox) {
  assert(connection.client == 0 && !by_client_.contains(client));
  connection.client = client;
  by_client_[client] = &connection;
  connection.use_mailbox(mailbox, mailboxes_);
  const broker::State& state = broker_.state();
  const std::vector<broker::Hold>& holds = state.clients.at(client).holds;
  if (holds.size() > broker::kHoldsAtOnce || state.forks.contains(client)) {
    // That is quicker to find, and only makes it hear of a few retirements for nothing.
    for (const auto& [id, segment] : state.segments) {
      if (broker_.may_read(client, segment.pool)) connection.attachments.assume_mapped(id);
    }
    return;
  }
  for (const broker::Hold& hold : holds) {
    if (hold.live()) connection.attachments.assume_mapped(state.buffers.at(hold.part.buffer).place.segment);
  }
}

void ConnectionTable::unbind(Connection& connection) {
  assert(of(connection.client) == &connection);
  by_client_.erase(std::exchange(connection.client, 0));
  connection.attachments = {};
}

Account& ConnectionTable::account_of(const broker::Peer& peer) {
  const auto [entry, is_new] = accounts_.try_emplace(peer.uid);
  if (is_new) entry->second.limits = broker_.limits_of(peer);
  return entry->second;
}

Account* ConnectionTable::find_account(broker::Uid uid) {
  const auto found = accounts_.find(uid);
  return found == accounts_.end() ? nullptr : &found->second;
}

void ConnectionTable::update_limits() {
  for (auto& [uid, account] : accounts_) account.limits = broker_.limits_of({.uid = uid});
}

std::vector<broker::ClientId> ConnectionTable::announce_retirement(broker::SegmentId segment) {
  std::vector<broker::ClientId> mappers;
  for (const auto& [client, connection] : by_client_) {
    if (connection->attachments.retire(segment)) mappers.push_back(client);
  }
  return mappers;
}

void ConnectionTable::end_all_that_are_welcomed() {
  // Ending one serves the requests that it has sent, and may so change the table.
  for (const auto& [client, earlier] : std::unordered_map(by_client_)) {
    if (Connection* connection = of(client); connection != nullptr && !connection->unanswered_hello)
      connection->drain();
  }
}

void ConnectionTable::send_overdue_welcomes() {
  for (const auto& [client, connection] : by_client_) {
    if (const auto hello = std::exchange(connection->unanswered_hello, {}))
      connection->send({.id = *hello, .result = broker_.welcome(client)});
  }
}

}  // namespace tensord::daemon
