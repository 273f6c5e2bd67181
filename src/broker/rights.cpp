#include <algorithm>

#include "base/fail.hpp"
#include "base/text.hpp"
#include "broker/broker.hpp"

namespace tensord::broker {
namespace {

bool includes(const Principals& principals, const Peer& peer) {
  return principals.everyone || std::count(principals.uids.begin(), principals.uids.end(), peer.uid) != 0 ||
         std::find_first_of(principals.gids.begin(), principals.gids.end(), peer.gids.begin(), peer.gids.end()) !=
             principals.gids.end();
}

const std::string* prefix_of(const std::string& name, const PoolConfig& pool) {
  const auto found = std::ranges::find_if(pool.prefixes, [&](const std::string& any) { return name.starts_with(any); });
  return found == pool.prefixes.end() ? nullptr : &*found;
}

}  // namespace

bool Broker::may(const Peer& peer, Right right, PoolId pool) const {
  const PoolConfig& config = settings_.pools[pool];
  return trusted(peer) || includes(config.writers, peer) || (right == Right::read && includes(config.readers, peer));
}

bool Broker::may(const Peer& peer, Right right, const StoredValue& value) const {
  return trusted(peer) || std::all_of(value.parts.begin(), value.parts.end(), [&](const Part& part) {
           return may(peer, right, state_.buffers.at(part.buffer).pool);
         });
}

bool Broker::may_in_any_pool(const Peer& peer, Right right) const {
  for (PoolId pool = 0; pool < settings_.pools.size(); ++pool) {
    if (may(peer, right, pool)) return true;
  }
  return false;
}

void Broker::require(const Call& call, Right right, PoolId pool) const {
  if (pool >= settings_.pools.size()) fail(Code::not_found, "there is no pool number ", pool);
  const Peer& peer = peer_of(call.client);
  if (may(peer, right, pool)) return;
  fail(Code::permission_denied, "user ", peer.uid, " may not ", right == Right::read ? "read" : "write", " pool ",
       quote(settings_.pools[pool].name), "; add it to the pool's ", right == Right::read ? "readers" : "writers");
}

void Broker::require(const Call& call, Right right, const StoredValue& value) const {
  for (const Part& part : value.parts) require(call, right, state_.buffers.at(part.buffer).pool);
}

std::optional<PoolId> Broker::pool_with_prefix_of(const std::string& name) const {
  for (PoolId pool = 0; pool < settings_.pools.size(); ++pool) {
    if (prefix_of(name, settings_.pools[pool]) != nullptr) return pool;
  }
  return std::nullopt;
}

void Broker::require_control_of_name(const Call& call, const std::string& name) const {
  const Peer& peer = peer_of(call.client);
  if (trusted(peer)) return;
  if (const std::optional<PoolId> pool = pool_with_prefix_of(name)) {
    if (may(peer, Right::write, *pool)) return;
    fail(Code::permission_denied, "names under ", quote(*prefix_of(name, settings_.pools[*pool])),
         " belong to the writers of pool ", quote(settings_.pools[*pool].name), ", and user ", peer.uid, " is not one");
  }
  if (const auto found = state_.names.find(name);
      found != state_.names.end() && found->second.value.owner != peer.uid) {
    fail(Code::permission_denied, "the name ", quote(name), " belongs to another user; choose another name");
  }
}

void Broker::charge(const Call& call, Charge charge) const {
  const Client& client = state_.clients.at(call.client);
  if (charge.holds > shared::kSlots - client.slots.taken()) {
    fail(Code::out_of_memory, "a client can hold at most ", shared::kSlots,
         " buffers; release some, or put small tensors together in a bundle");
  }
  const Uid uid = client.peer.uid;
  const UserLimits& limits = settings_.limits;
  const UserUsage usage = state_.usage_of(uid);
  if (charge.holds > 0 && usage.holds + charge.holds > limits.holds) {
    refuse_at_limit(uid, cat(limits.holds, " holds"), "holds", "release some tensors");
  }
  if (charge.name && usage.names >= limits.names)
    refuse_at_limit(uid, cat(limits.names, " names"), "names", "remove some");
  if (charge.ticket && usage.tickets >= limits.tickets) {
    refuse_at_limit(uid, cat(limits.tickets, " tickets"), "tickets", "claim some");
  }
  if (charge.stored_bytes == 0) return;
  if (!memory_shortage_.empty()) fail(Code::out_of_memory, memory_shortage_);
  if (balance_of(state_.stored_bytes, uid) + charge.stored_bytes > limits.stored_bytes) {
    refuse_at_limit(uid, cat(format_bytes(limits.stored_bytes), " of the daemon's memory for names, tickets and meta"),
                    "stored_bytes", "remove some");
  }
}

}  // namespace tensord::broker
