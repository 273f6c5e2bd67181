#pragma once

#include "broker/lifetime/loans.hpp"
#include "broker/policy/access.hpp"

namespace tensord::broker {

// Who else holds a buffer, and who may write it. A buffer is frozen only when nobody else can write it, and becomes
// writable again only for its sole holder. Each answer first takes in the releases and loans that could change it.
class Ownership {
 public:
  Ownership(Context& context, const Access& access, const LoanTracer& tracer, Holds& holds, Loans& loans)
      : context_(context), access_(access), tracer_(tracer), holds_(holds), loans_(loans) {}

  Outcome serve(Call& call, const wire::Freeze& request);
  Outcome serve(Call& call, const wire::CountHolders& count);
  Outcome serve(Call& call, const wire::Reclaim& reclaim);

  // Freezes the holds' buffers or, if others can still write some, lists those and freezes nothing.
  wire::WritableElsewhere freeze(const Call& call, const std::vector<HoldId>& holds);

 private:
  Context& context_;
  const Access& access_;
  const LoanTracer& tracer_;
  Holds& holds_;
  Loans& loans_;
};

}  // namespace tensord::broker
