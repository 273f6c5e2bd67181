#include "broker/clients/arrivals.hpp"

#include "base/fail.hpp"
#include "wire/limits.hpp"

namespace tensord::broker {

void Arrivals::admit_connection(const Peer& peer, std::uint64_t of_user, std::uint64_t in_all) {
  access_.require_some_right(peer);
  const State& state = context_.state();
  // A client's own connection is paid for, and it must be able to come back.
  const std::uint64_t clients = state.usage_of(peer.uid).clients;
  if (access_.trusted(peer) || of_user < clients) return;
  const std::uint64_t own = of_user + 1 - clients;
  const std::uint64_t all = excess(in_all, state.clients.size()) + 1;
  limits_.require_within_connections(peer, of_user);
  descriptor_room_.make(peer, own, all);
  limits_.require_descriptors_for_connection(peer, own, all);
}

ClientId Arrivals::add(const Peer& peer, const std::string& secret, shared::Ledger ledger, bool knows_sparse) {
  access_.require_some_right(peer);
  descriptor_room_.make(peer, kDescriptorsPerClient, kDescriptorsPerClient);
  limits_.require_room_for_client(peer, false, 0);
  return admit(peer, secret, ledger, knows_sparse);
}

ClientId Arrivals::admit(const Peer& peer, const std::string& secret, shared::Ledger ledger, bool knows_sparse) {
  const State& state = context_.state();
  if (secret.size() < 16 || secret.size() > 64 || state.client_by_secret.contains(secret)) {
    fail(Code::invalid_argument, "a client's secret must be 16 to 64 random bytes of its own");
  }
  if (state.lock_tokens.taken() == UINT16_MAX)
    fail(Code::out_of_memory, "a daemon has at most ", UINT16_MAX, " clients");
  const ClientId client = context_.next_id();
  context_.commit(ClientAdded{client, peer, secret, state.lock_tokens.next() + 1, context_.now(), knows_sparse});
  context_.attach_ledger(client, ledger);
  return client;
}

ClientId Arrivals::fork(ClientId parent, const wire::Fork& fork, shared::Ledger ledger) {
  // Also after a refusal, the parent must learn that the Fork has been handled.
  fork_handled(parent, fork.number);
  const Client& forker = context_.client(parent);
  descriptor_room_.make(forker.peer, kDescriptorsPerClient, kDescriptorsPerClient);
  limits_.require_room_for_client(forker.peer, true, std::uint64_t{fork.loans} + forker.slots.taken());
  const ClientId child = admit(forker.peer, fork.secret, ledger, forker.knows_sparse);
  borrowing_.inherit(parent, child, fork);
  inheritance_.begin(parent, child);
  return child;
}

ClientId Arrivals::resume(const Peer& peer, const std::string& secret) {
  const auto& clients = context_.state().client_by_secret;
  const auto found = clients.find(secret);
  if (found == clients.end()) fail(Code::not_found, "the daemon does not know this client");
  // It sends its waiting calls again.
  context_.waits().drop_all(found->second);
  change_peer(found->second, peer);
  return found->second;
}

void Arrivals::change_peer(ClientId client, const Peer& peer) {
  if (peer != context_.peer_of(client)) context_.commit(PeerChanged{client, peer});
}

wire::Welcome Arrivals::welcome(ClientId client) const {
  wire::Welcome welcome{wire::kVersion, {wire::kFeatures.begin(), wire::kFeatures.end()}};
  for (PoolId pool = 0; pool < context_.pool_count(); ++pool) {
    const PoolConfig& config = context_.config(pool);
    welcome.pools.push_back({.name = config.name,
                             .memory = static_cast<std::uint32_t>(config.memory),
                             .readable = access_.may(context_.peer_of(client), Right::read, pool),
                             .writable = access_.may_write(client, pool) && !config.removed && !config.traits.foreign,
                             .device = config.device});
  }
  return welcome;
}

void Arrivals::publish() {
  const Context::Ledgers& ledgers = context_.ledgers();
  for (const Record& record : context_.output().records) {
    const auto* added = std::get_if<ClientAdded>(&record);
    if (added == nullptr || !ledgers.contains(added->client)) continue;
    ledgers.at(added->client).header().lock_token.store(added->lock_token, std::memory_order_release);
  }
  for (const auto& [parent, number] : std::exchange(forks_handled_, {})) {
    if (inheritance_.unfinished_with(parent) != 0) {
      forks_handled_.emplace_back(parent, number);
    } else if (ledgers.contains(parent)) {
      ledgers.at(parent).header().forks_done.store(number, std::memory_order_release);
    }
  }
}

}  // namespace tensord::broker
