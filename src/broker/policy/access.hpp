#pragma once

#include "broker/core/context.hpp"

namespace tensord::broker {

enum class Right { read, write };

// Who may do what. Every right follows from the pools' readers, writers and prefixes, and root and the daemon's own
// user have them all. It changes nothing: a `require` returns or throws the refusal.
class Access {
 public:
  explicit Access(const Context& context) : context_(context) {}

  [[nodiscard]] bool trusted(const Peer& peer) const {
    return peer.uid == 0 || peer.uid == context_.settings().daemon_uid;
  }
  [[nodiscard]] bool may(const Peer& peer, Right right, PoolId pool) const;
  [[nodiscard]] bool may(const Peer& peer, Right right, const StoredValue& value) const;
  [[nodiscard]] bool may_write(ClientId client, PoolId pool) const {
    return may(context_.peer_of(client), Right::write, pool);
  }
  [[nodiscard]] bool may_in_any_pool(const Peer& peer, Right right) const;
  // A bit for each pool. The user may read a value if it may read all that it lies in.
  [[nodiscard]] std::uint64_t readable_pools(const Peer& peer) const;
  void require(const Call& call, Right right, PoolId pool) const;
  void require(const Call& call, Right right, const StoredValue& value) const;
  void require_some_right(const Peer& peer) const;

  // The pool to whose users this name or channel is reserved.
  [[nodiscard]] std::optional<PoolId> pool_with_prefix_of(const std::string& name) const;
  // To put, make or remove it.
  void require_control_of_name(const Call& call, const std::string& name) const;
  // For a user who has passed that check while the name's owner was not known.
  [[nodiscard]] bool may_replace(Uid uid, const std::string& name, Uid owner) const;

  void require_right_to_join(const Call& call, const wire::Join& join) const;
  [[nodiscard]] bool may_send_to(const Peer& sender, const Peer& receiver) const;
  // Whether, as a receiver, it may make senders wait.
  [[nodiscard]] bool may_block(const Peer& peer, PoolId pool) const;

  // Whether reports show the asker what that user holds in the pool.
  [[nodiscard]] bool sees_holder(const Peer& asker, Uid holder, PoolId pool) const;

 private:
  const Context& context_;
};

}  // namespace tensord::broker
