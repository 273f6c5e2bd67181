#pragma once

#include <set>

#include "broker/core/context.hpp"
#include "broker/links/link_memory.hpp"

namespace tensord::broker {

// Whether a hold's buffer may be out on loan. A word that is gone was erased by a daemon that died before it could
// record that, so it may have been lent too.
inline bool is_lent(shared::HoldWord word) { return word.has(shared::kLent) || word.state == shared::HoldState::gone; }

// Tells which loans are real. Clients can write anything into a link's table of loans, so a loan counts only if it
// traces back, perhaps through forwarders, to a lent hold or to a loan that the daemon has taken over. It changes
// nothing.
class LoanTracer {
 public:
  LoanTracer(const Context& context, const LinkMemory& memory) : context_(context), memory_(memory) {}

  // Whether the lane has a real loan of the buffer. The id may be any number.
  [[nodiscard]] bool on_loan(LaneId lane, BufferId id) const;
  [[nodiscard]] bool has_lent_hold(ClientId client, BufferId buffer) const;
  // How many of the buffer's takeovers are for messages that this client has received.
  [[nodiscard]] std::uint64_t takeovers_received_by(ClientId client, BufferId buffer) const;
  // To this borrower, or to any. These loans are not traced, so use the result only for reports.
  [[nodiscard]] std::set<BufferId> buffers_on_loan(std::optional<ClientId> borrower = {}) const;

 private:
  const Context& context_;
  const LinkMemory& memory_;
};

}  // namespace tensord::broker
