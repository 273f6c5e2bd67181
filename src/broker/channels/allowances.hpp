#pragma once

#include <map>

#include "broker/core/context.hpp"

namespace tensord::broker {

// How much a sender may lend to another user. A lent buffer can come to count against its borrower's quota, so the
// lender is told what that quota has left, and told to ask again whenever the borrower's charges change.
class Allowances {
 public:
  explicit Allowances(Context& context) : context_(context) {}

  // In bytes, by pool. Empty if no pool has a quota.
  std::vector<std::uint64_t> grant_in(LaneId lane);
  // Ends each event.
  void review();

 private:
  [[nodiscard]] Uid borrower_of(LaneId lane) const;

  Context& context_;
  // For each lane whose lender has been given allowances: the borrower's charges, by pool, that they rest on.
  std::map<LaneId, std::vector<std::uint64_t>> charges_told_;
};

}  // namespace tensord::broker
