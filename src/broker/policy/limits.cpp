#include "broker/policy/limits.hpp"

#include <algorithm>

#include "base/fail.hpp"

namespace tensord::broker {

void refuse_at_limit(Uid uid, std::string_view amount, std::string_view key, std::string_view cure) {
  fail(Code::out_of_memory, "user ", uid, " has reached its limit of ", amount, "; ", cure, ", or raise limits.", key,
       " in the daemon's config");
}

UserLimits Limits::limits_of(const Peer& peer) const {
  UserLimits limits = context_.settings().limits;
  // Under a very low ulimit, a quarter would not let a user do anything.
  const std::uint64_t share = std::max<std::uint64_t>(context_.settings().descriptors / 4, 16);
  limits.descriptors = limits.descriptors.value_or(share);
  limits.unread_descriptors = limits.unread_descriptors.value_or(share);
  if (access_.trusted(peer)) limits.descriptors = limits.unread_descriptors = limits.connections = UINT32_MAX;
  return limits;
}

void Limits::require_within_limits(const Call& call, Addition addition) const {
  const Client& client = context_.client(call.client);
  if (addition.holds > shared::kSlots - client.slots.taken()) {
    fail(Code::out_of_memory, "a client can hold at most ", shared::kSlots,
         " buffers; release some, or put small tensors together in a bundle");
  }
  const Uid uid = client.peer.uid;
  const UserLimits& limits = context_.settings().limits;
  const UserUsage usage = context_.state().usage_of(uid);
  if (addition.holds > 0 && usage.holds + addition.holds > limits.holds) {
    refuse_at_limit(uid, cat(limits.holds, " holds"), "holds", "release some tensors");
  }
  if (addition.name && usage.names >= limits.names) {
    refuse_at_limit(uid, cat(limits.names, " names"), "names", "remove some");
  }
  if (addition.ticket && usage.tickets >= limits.tickets) {
    refuse_at_limit(uid, cat(limits.tickets, " tickets"), "tickets", "claim some");
  }
  if (addition.stored_bytes == 0) return;
  if (!memory_shortage_.empty()) fail(Code::out_of_memory, memory_shortage_);
  if (balance_of(context_.state().stored_bytes, uid) + addition.stored_bytes > limits.stored_bytes) {
    refuse_at_limit(uid, cat(format_bytes(limits.stored_bytes), " of the daemon's memory for names, tickets and meta"),
                    "stored_bytes", "remove some");
  }
}

void Limits::require_within_connections(const Peer& peer, std::uint64_t of_user) const {
  if (const std::uint64_t limit = limits_of(peer).connections; of_user >= limit)
    refuse_at_limit(peer.uid, cat(limit, " connections"), "connections", "close some");
}

void Limits::require_descriptors_for_connection(const Peer& peer, std::uint64_t own, std::uint64_t in_all) const {
  if (const std::uint64_t limit = *limits_of(peer).descriptors; descriptors_of(peer.uid) + own > limit)
    refuse_at_limit(peer.uid, cat(limit, " descriptors"), "descriptors", "close some connections");
  if (!descriptors_allow(in_all)) refuse_client();
}

// A fork has happened whatever is decided here, and a child that is refused has no holds of its own. So forks get some
// grace, for which the server keeps descriptors outside the budget. Operators get more, so that they can come and make
// room.
void Limits::require_room_for_client(const Peer& peer, bool forked, std::uint64_t holds) const {
  const UserLimits limits = limits_of(peer);
  const UserUsage usage = context_.state().usage_of(peer.uid);
  const auto exceeds = [&](std::uint64_t amount, std::uint64_t limit) {
    return amount > limit + (forked ? limit / 4 : 0);
  };
  if (exceeds(usage.clients + 1, limits.connections)) {
    refuse_at_limit(peer.uid, cat(limits.connections, " connections"), "connections", "close some");
  }
  if (exceeds(descriptors_of(peer.uid) + kDescriptorsPerClient, *limits.descriptors)) {
    refuse_at_limit(peer.uid, cat(*limits.descriptors, " descriptors"), "descriptors", "close some connections");
  }
  if (holds > 0 && exceeds(usage.holds + holds, limits.holds)) {
    refuse_at_limit(peer.uid, cat(limits.holds, " holds"), "holds", "release some tensors");
  }
  const std::uint64_t budget = context_.settings().descriptors;
  const std::uint64_t for_forks = 8 + budget / 32;
  const std::uint64_t grace = forked ? for_forks : access_.trusted(peer) ? for_forks + 2 * kDescriptorsPerClient : 0;
  if (descriptors_in_use() + kDescriptorsPerClient > budget + grace) refuse_client();
}

void Limits::refuse_client() const {
  fail(Code::out_of_memory, "the daemon has no descriptors for more than its ", context_.state().clients.size(),
       " clients; raise its limit with ulimit -n or LimitNOFILE");
}

std::uint64_t Limits::quota_left(PoolId pool, Uid uid) const {
  const std::uint64_t quota = context_.config(pool).quota.value_or(UINT64_MAX);
  return quota - std::min(quota, balance_of(context_.usage(pool).charged, uid));
}

std::uint64_t Limits::descriptors_in_use() const {
  const State& state = context_.state();
  return state.segments.size() + kDescriptorsPerClient * state.clients.size() + state.channels.descriptors();
}

bool Limits::descriptors_allow(std::uint64_t more) const {
  return descriptors_in_use() + more <= context_.settings().descriptors;
}

std::uint64_t Limits::descriptors_of(Uid uid) const {
  const UserUsage usage = context_.state().usage_of(uid);
  return usage.segments + usage.channel_descriptors + kDescriptorsPerClient * usage.clients;
}

}  // namespace tensord::broker
