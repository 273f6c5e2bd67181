#pragma once

#include <map>
#include <memory>
#include <unordered_map>

#include "broker/broker.hpp"
#include "daemon/connections/connection.hpp"

namespace tensord::daemon {

// Owns the connections and their users' accounts, and knows which connection each client has at present. An account
// outlives its connections, and a client has at most one. For the loop's thread.
class ConnectionTable {
 public:
  // All connections report to `owner`. Unless `polls`, no mailbox is ever opened.
  ConnectionTable(EventLoop& loop, const broker::Broker& broker, Connection::Owner& owner, bool polls);

  Connection& add(Fd socket, broker::Peer peer);
  [[nodiscard]] std::size_t size() const { return connections_.size(); }
  // Destroys it once the present callback has returned.
  void remove_later(Connection& connection);

  // Makes it the client's connection, until it ends. The mailbox must stay mapped that long.
  void bind(Connection& connection, broker::ClientId client, shared::Mailbox& mailbox);
  void unbind(Connection& connection);
  // Null while the client has none.
  [[nodiscard]] Connection* of(broker::ClientId client) const {
    const auto found = by_client_.find(client);
    return found == by_client_.end() ? nullptr : found->second;
  }

  // Makes one if there is none.
  Account& account_of(const broker::Peer& peer);
  [[nodiscard]] Account* find_account(broker::Uid uid);
  // After the broker has been reconfigured.
  void update_limits();

  // Each client that may have the segment mapped hears of it with its next reply. Returns those clients.
  std::vector<broker::ClientId> announce_retirement(broker::SegmentId segment);
  // For when the pools change.
  void end_all_that_are_welcomed();
  void send_overdue_welcomes();
  [[nodiscard]] Polled& mailboxes() { return mailboxes_; }

 private:
  EventLoop& loop_;
  const broker::Broker& broker_;
  Connection::Owner& owner_;
  ReaderWatch readers_;
  MailboxWatch mailboxes_;
  std::map<broker::Uid, Account> accounts_;
  std::map<const Connection*, std::unique_ptr<Connection>> connections_;
  std::unordered_map<broker::ClientId, Connection*> by_client_;
};

}  // namespace tensord::daemon
