#pragma once

#include "broker/clients/inheritance.hpp"
#include "broker/lifetime/borrowing.hpp"
#include "broker/reclaim/descriptor_room.hpp"

namespace tensord::broker {

// How clients come: new, forked from another, or back on a new connection. One that is refused gets an Error and leaves
// nothing in the state. A forked child starts with holds of its own on all that it has inherited.
class Arrivals {
 public:
  Arrivals(Context& context, const Access& access, const Limits& limits, Inheritance& inheritance, Borrowing& borrowing,
           DescriptorRoom& descriptor_room)
      : context_(context),
        access_(access),
        limits_(limits),
        inheritance_(inheritance),
        borrowing_(borrowing),
        descriptor_room_(descriptor_room) {}

  // Given how many connections the server has already, with or without a client.
  void admit_connection(const Peer& peer, std::uint64_t of_user, std::uint64_t in_all);
  ClientId add(const Peer& peer, const std::string& secret, shared::Ledger ledger, bool knows_sparse);
  ClientId fork(ClientId parent, const wire::Fork& fork, shared::Ledger ledger);
  void fork_handled(ClientId parent, std::uint64_t number) { forks_handled_.emplace_back(parent, number); }
  ClientId resume(const Peer& peer, const std::string& secret);
  void change_peer(ClientId client, const Peer& peer);
  [[nodiscard]] wire::Welcome welcome(ClientId client) const;

  // Tells new clients their lock tokens, and parents that their forks are handled. Both act on that at once, so it
  // waits until the records are safe.
  void publish();

 private:
  ClientId admit(const Peer& peer, const std::string& secret, shared::Ledger ledger, bool knows_sparse);

  Context& context_;
  const Access& access_;
  const Limits& limits_;
  Inheritance& inheritance_;
  Borrowing& borrowing_;
  DescriptorRoom& descriptor_room_;
  std::vector<std::pair<ClientId, std::uint64_t>> forks_handled_;
};

}  // namespace tensord::broker
