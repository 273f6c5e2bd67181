#include "broker/policy/access.hpp"

#include <algorithm>

#include "base/fail.hpp"
#include "base/text.hpp"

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

bool Access::may(const Peer& peer, Right right, PoolId pool) const {
  const PoolConfig& config = context_.config(pool);
  return trusted(peer) || includes(config.writers, peer) || (right == Right::read && includes(config.readers, peer));
}

bool Access::may(const Peer& peer, Right right, const StoredValue& value) const {
  return trusted(peer) || std::all_of(value.parts.begin(), value.parts.end(), [&](const Part& part) {
           return may(peer, right, context_.buffer(part.buffer).pool);
         });
}

bool Access::may_in_any_pool(const Peer& peer, Right right) const {
  for (PoolId pool = 0; pool < context_.pool_count(); ++pool) {
    if (may(peer, right, pool)) return true;
  }
  return false;
}

std::uint64_t Access::readable_pools(const Peer& peer) const {
  std::uint64_t pools = 0;
  for (PoolId pool = 0; pool < context_.pool_count(); ++pool) {
    if (may(peer, Right::read, pool)) pools |= std::uint64_t{1} << pool;
  }
  return pools;
}

void Access::require(const Call& call, Right right, PoolId pool) const {
  if (pool >= context_.pool_count()) fail(Code::not_found, "there is no pool number ", pool);
  const Peer& peer = context_.peer_of(call.client);
  if (may(peer, right, pool)) return;
  fail(Code::permission_denied, "user ", peer.uid, " may not ", right == Right::read ? "read" : "write", " pool ",
       quote(context_.config(pool).name), "; add it to the pool's ", right == Right::read ? "readers" : "writers");
}

void Access::require(const Call& call, Right right, const StoredValue& value) const {
  for (const Part& part : value.parts) require(call, right, context_.buffer(part.buffer).pool);
}

void Access::require_some_right(const Peer& peer) const {
  if (may_in_any_pool(peer, Right::read)) return;
  fail(Code::permission_denied, "user ", peer.uid,
       " has no right to any of this daemon's pools; add it to a pool's readers or writers");
}

std::optional<PoolId> Access::pool_with_prefix_of(const std::string& name) const {
  for (PoolId pool = 0; pool < context_.pool_count(); ++pool) {
    if (prefix_of(name, context_.config(pool)) != nullptr) return pool;
  }
  return std::nullopt;
}

void Access::require_control_of_name(const Call& call, const std::string& name) const {
  const Peer& peer = context_.peer_of(call.client);
  if (trusted(peer)) return;
  if (const std::optional<PoolId> pool = pool_with_prefix_of(name)) {
    if (may(peer, Right::write, *pool)) return;
    const PoolConfig& config = context_.config(*pool);
    fail(Code::permission_denied, "names under ", quote(*prefix_of(name, config)), " belong to the writers of pool ",
         quote(config.name), ", and user ", peer.uid, " is not one");
  }
  const auto& names = context_.state().names;
  const auto found = names.find(name);
  const Copy* copy = context_.state().disks.copy_of(name);
  if (found != names.end() ? found->second.value.owner != peer.uid : copy != nullptr && copy->owner != peer.uid) {
    fail(Code::permission_denied, "the name ", quote(name), " belongs to another user; choose another name");
  }
}

bool Access::may_replace(Uid uid, const std::string& name, Uid owner) const {
  return uid == owner || trusted({.uid = uid}) || pool_with_prefix_of(name).has_value();
}

void Access::require_right_to_join(const Call& call, const wire::Join& join) const {
  const Peer& peer = context_.peer_of(call.client);
  const std::optional<PoolId> owner = pool_with_prefix_of(join.channel);
  bool may_join = false;
  bool blocks = false;
  for (PoolId pool = 0; pool < context_.pool_count(); ++pool) {
    if (owner.value_or(pool) != pool) continue;
    may_join = may_join || may(peer, join.receiver ? Right::read : Right::write, pool);
    blocks = blocks || may_block(peer, pool);
  }
  if (!may_join) require(call, join.receiver ? Right::read : Right::write, owner.value_or(0));
  if (join.receiver && !join.latest && !blocks) {
    fail(Code::permission_denied, "user ", peer.uid,
         " has only the read right, and so may not hold back the senders of ", quote(join.channel),
         "; use the policy latest, or set the pool's readers_may_block");
  }
}

bool Access::may_send_to(const Peer& sender, const Peer& receiver) const {
  for (PoolId pool = 0; pool < context_.pool_count(); ++pool) {
    if (may(sender, Right::write, pool) && may(receiver, Right::read, pool)) return true;
  }
  return false;
}

bool Access::may_block(const Peer& peer, PoolId pool) const {
  return may(peer, context_.config(pool).readers_may_block ? Right::read : Right::write, pool);
}

// A pool's writers share its room, and must be able to tell who takes it.
bool Access::sees_holder(const Peer& asker, Uid holder, PoolId pool) const {
  return asker.uid == holder || may(asker, Right::write, pool);
}

}  // namespace tensord::broker
