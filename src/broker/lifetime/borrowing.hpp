#pragma once

#include "broker/lifetime/holds.hpp"
#include "broker/links/loan_tracer.hpp"
#include "broker/policy/limits.hpp"

namespace tensord::broker {

// What a receiver gets for a loan: the buffer's place, or a hold of its own. It gets either only for a real loan to
// itself, in a pool that it may read, and never the right to write.
class Borrowing {
 public:
  Borrowing(Context& context, const Access& access, const Limits& limits, const LoanTracer& tracer, Holds& holds)
      : context_(context), access_(access), limits_(limits), tracer_(tracer), holds_(holds) {}

  Outcome serve(Call& call, const wire::Inspect& inspect);
  Outcome serve(Call& call, const wire::Borrow& borrow);

  // Gives a forked child holds on the buffers that its parent has on loan, as if the parent had borrowed them just
  // before.
  void inherit(ClientId parent, ClientId child, const wire::Fork& fork);

 private:
  [[nodiscard]] bool is_on_loan_to(const Call& call, LaneId lane, BufferId buffer) const;

  Context& context_;
  const Access& access_;
  const Limits& limits_;
  const LoanTracer& tracer_;
  Holds& holds_;
};

}  // namespace tensord::broker
