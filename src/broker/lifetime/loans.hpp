#pragma once

#include <set>
#include <tuple>

#include "broker/lifetime/holds.hpp"
#include "broker/links/loan_tracer.hpp"
#include "broker/links/message_counts.hpp"

namespace tensord::broker {

// Messages' references to buffers.
//
// A message lends its buffers without the daemon, and the lender's hold keeps them alive. So the daemon looks at a loan
// only when the lender may stop doing so: when a lent hold ends, when a link closes, or when someone asks who holds the
// buffer. It then takes the loan over. That takeover is a daemon reference, which lasts until the loan is back, and the
// buffer is from then on shared in the ordinary way. A closed link is removed with its last takeover.
class Loans {
 public:
  Loans(Context& context, LinkMemory& memory, MessageCounts& counts, const LoanTracer& tracer, Holds& holds)
      : context_(context), memory_(memory), counts_(counts), tracer_(tracer), holds_(holds) {}

  // The loans of the buffer in the lender's open links. The caller knows that the lender has the buffer.
  void take_over_from(ClientId lender, BufferId buffer);
  // The real loans in the lane, up to this message.
  void take_over_in(LaneId lane, std::uint64_t last_position);
  // Afterwards the buffer's daemon references tell whether it is on loan.
  void take_over_all_of(BufferId buffer);
  void end_takeover(const Takeover& takeover);
  // Returns a relayed loan in its borrower's place, having taken over the loans further on.
  void end_relay(LaneId lane, std::uint32_t loan, std::uint64_t position);
  // Once the user who allocated a lent buffer has let go of it, it counts against the quota of one who keeps it.
  void move_charge_to_a_keeper(BufferId id);

  // These three only note lanes whose loans may have come back: one, those of a client, or all with a takeover.
  void check_later(LaneId lane) { lanes_to_check_.insert(lane); }
  void check_later_for(ClientId client);
  void check_all_later();
  // Ends the takeovers of the returned loans in those lanes, and removes the closed links that have none left.
  void collect_returns() {
    while (!lanes_to_check_.empty()) collect_returns_in(lanes_to_check_.extract(lanes_to_check_.begin()).value());
  }

  // Writes the ends of relays into their links. That cannot be undone, so it waits until the records are safe.
  void publish();

 private:
  void take_over(const Takeover& takeover, std::uint64_t position);
  void collect_returns_in(LaneId id);
  void remove_link_if_done(LinkId id);

  Context& context_;
  LinkMemory& memory_;
  MessageCounts& counts_;
  const LoanTracer& tracer_;
  Holds& holds_;
  std::set<LaneId> lanes_to_check_;
  std::vector<std::tuple<LaneId, std::uint32_t, shared::LoanWord>> relays_ended_;
};

}  // namespace tensord::broker
