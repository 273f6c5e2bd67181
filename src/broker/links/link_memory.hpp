#pragma once

#include <algorithm>
#include <optional>
#include <unordered_map>

#include "broker/state/channel_records.hpp"

namespace tensord::broker {

// The broker's view of the links' shared memory. The server makes that only when an end first opens a link, so a link
// may have none, and then has no loans. Whatever is read from it comes from clients, and must be checked.
class LinkMemory {
 public:
  void attach(LinkId link, shared::Link memory) { links_[link] = memory; }
  void detach(LinkId link) { links_.erase(link); }

  [[nodiscard]] bool has(LinkId link) const { return links_.contains(link); }
  [[nodiscard]] const shared::Link& at(LinkId link) const { return links_.at(link); }
  [[nodiscard]] std::optional<shared::Lane> lane(LaneId lane) const {
    const auto found = links_.find(shared::link_of(lane));
    if (found == links_.end()) return std::nullopt;
    return found->second.lane(shared::lender_of(lane));
  }

  // Calls `visit(index, copy)` for each loan that is not back.
  template <class Visit>
  void for_each_loan(LaneId id, Visit visit) const {
    const std::optional<shared::Lane> found = lane(id);
    if (!found) return;
    const std::uint64_t used = std::min<std::uint64_t>(found->header->loans_used.load(), found->loans.size());
    for (std::uint32_t index = 0; index < used; ++index) {
      const shared::LoanCopy loan = found->loans[index].copy();
      // A lender that died between writing a loan and publishing its message has lent nothing.
      if (loan.parts != 0 && found->published(loan.word.position())) visit(index, loan);
    }
  }

  // How many messages the borrower has yet to take.
  [[nodiscard]] std::uint64_t queued_in(LaneId id) const {
    std::uint64_t queued = 0;
    for_each_loan(id, [&](std::uint32_t /*index*/, const shared::LoanCopy& loan) {
      if (loan.word.state() == shared::LoanState::out && loan.word.position() > lane(id)->header->passed.load())
        ++queued;
    });
    return queued;
  }

 private:
  std::unordered_map<LinkId, shared::Link> links_;
};

inline bool lends(const shared::LoanCopy& loan, std::uint64_t buffer) {
  return std::find(loan.buffers().begin(), loan.buffers().end(), buffer) != loan.buffers().end();
}

}  // namespace tensord::broker
