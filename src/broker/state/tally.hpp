#pragma once

#include <cassert>

#include "broker/state/state.hpp"

namespace tensord::broker {

// The counting that the appliers of records share. Each method adds something, or with a sign of -1 takes it back.
//
// The broker makes only records that fit the state, so a failed lookup in an applier is a bug, and stops the daemon.
class Tally {
 public:
  Tally(State& state, Origin origin) : state_(state), origin_(origin) {}

 protected:
  template <class Count>
  Count change(Count& count, std::uint64_t amount, int sign) const {
    assert(sign > 0 || count >= amount || origin_ != Origin::broker);
    return count += static_cast<Count>(sign * amount);
  }

  // Zero balances are dropped, so that the map follows the live state.
  void add_to(std::map<Uid, std::uint64_t>& balances, Uid uid, std::uint64_t bytes, int sign) const {
    if (change(balances[uid], bytes, sign) == 0) balances.erase(uid);
  }

  void tally(Uid uid, std::uint64_t UserUsage::*what, std::uint64_t amount, int sign) {
    if (amount == 0) return;
    UserUsage& usage = state_.users[uid];
    if (change(usage.*what, amount, sign) == 0 && usage == UserUsage{}) state_.users.erase(uid);
  }

  // Counts a value as a daemon reference to its buffers, and against its owner.
  void count(const StoredValue& value, std::size_t key_bytes, int sign, bool may_leave_memory = false) {
    if (value.parts.empty()) return;
    const auto count_part = [&](const Part& part) {
      Buffer& buffer = state_.buffers.at(part.buffer);
      PoolUsage& pool = state_.pools[buffer.pool];
      change(buffer.daemon_refs, 1, sign);
      change(buffer.writers, part.writable, sign);
      change(pool.stored_bytes, buffer.size, sign);
      if (!may_leave_memory) return;
      const bool is_only_one = change(buffer.evictable_refs, 1, sign) == (sign > 0 ? 1U : 0U);
      if (is_only_one) change(pool.evictable_bytes, buffer.size, sign);
      change(pool.evictable_refs, 1, sign);
    };
    if (value.parts.size() == 1) {
      count_part(value.parts.front());
    } else {
      for (const Part& part : distinct_parts(value)) count_part(part);
    }
    add_to(state_.stored_bytes, value.owner, stored_size(value, key_bytes), sign);
  }

  State& state_;
  const Origin origin_;
};

}  // namespace tensord::broker
