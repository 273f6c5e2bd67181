#pragma once

#include <string_view>

#include "base/sizes.hpp"
#include "broker/policy/access.hpp"

namespace tensord::broker {

// Throws the refusal for the limit with this key in the config.
[[noreturn]] void refuse_at_limit(Uid uid, std::string_view amount, std::string_view key, std::string_view cure);

// What a request would add to its user's account.
struct Addition {
  std::size_t holds = 0;
  std::uint64_t stored_bytes = 0;
  bool name = false;
  bool ticket = false;
};

// How much a user may take: the config's limits, the pools' quotas and the daemon's budget of descriptors. It only
// checks. The charges themselves follow from the records, so a refused request has nothing to give back.
class Limits {
 public:
  Limits(const Context& context, const Access& access) : context_(context), access_(access) {}

  // With nothing unset.
  [[nodiscard]] UserLimits limits_of(const Peer& peer) const;
  void require_within_limits(const Call& call, Addition addition) const;
  // Given how many connections the user has already.
  void require_within_connections(const Peer& peer, std::uint64_t of_user) const;
  // Given how many connections have no client yet, with the new one.
  void require_descriptors_for_connection(const Peer& peer, std::uint64_t own, std::uint64_t in_all) const;
  void require_room_for_client(const Peer& peer, bool forked, std::uint64_t holds) const;
  // While it is not empty, whatever would take more of the daemon's memory is refused with this reason.
  void set_memory_shortage(std::string reason) { memory_shortage_ = std::move(reason); }
  [[nodiscard]] bool memory_is_short() const { return !memory_shortage_.empty(); }

  [[nodiscard]] std::uint64_t quota_left(PoolId pool, Uid uid) const;

  [[nodiscard]] std::uint64_t descriptors_in_use() const;
  // Whether the daemon's budget has this many left.
  [[nodiscard]] bool descriptors_allow(std::uint64_t more) const;
  [[nodiscard]] std::uint64_t descriptors_of(Uid uid) const;

 private:
  [[noreturn]] void refuse_client() const;

  const Context& context_;
  const Access& access_;
  std::string memory_shortage_;
};

}  // namespace tensord::broker
