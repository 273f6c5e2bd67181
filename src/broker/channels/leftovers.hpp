#pragma once

#include <map>

#include "broker/lifetime/loans.hpp"

namespace tensord::broker {

// What senders that have left have queued for `latest` receivers. No sender pushes these messages out any more, so the
// daemon does, in their lenders' place: a receiver that takes nothing would otherwise keep a link for each.
//
// A receiver always keeps the newest `depth` of them. Older ones stay while their sender is among the last kSenders to
// leave something, and no allocation lacks their room. Those that go count as dropped.
class Leftovers {
 public:
  static constexpr std::size_t kSenders = 8;

  Leftovers(const State& state, const LinkMemory& memory, Loans& loans)
      : state_(state), memory_(memory), loans_(loans) {}

  // Takes any link whose loans have been taken over, and returns whether it is one of these.
  bool add(LinkId link);
  void forget(EndId receiver) { links_.erase(receiver); }
  // Drops, for each receiver, the oldest that lie in the pool and may go. Returns whether there were any.
  bool make_room_in(PoolId pool);

 private:
  [[nodiscard]] shared::Lane lane(LinkId link) const { return memory_.at(link).lane(Side::sender); }
  // The positions of its queued messages, by loan.
  [[nodiscard]] std::map<std::uint32_t, std::uint64_t> queued_in(LinkId link) const;
  [[nodiscard]] bool lies_in(LinkId link, PoolId pool) const;
  std::size_t count_spare(std::vector<LinkId>& links) const;
  void drop(std::vector<LinkId>& links, std::size_t index);

  const State& state_;
  const LinkMemory& memory_;
  Loans& loans_;
  // By receiver, in the order in which their senders left. After a restart, in the order in which they joined.
  std::map<EndId, std::vector<LinkId>> links_;
};

}  // namespace tensord::broker
