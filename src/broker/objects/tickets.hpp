#pragma once

#include "broker/objects/values.hpp"

namespace tensord::broker {

// Values under secret tickets. A ticket holds its buffers until its claims are used up or its time to live is over.
// That time starts only when its sponsor ends, if it has one, and starts again with each claim of that sponsor's
// tickets.
class Tickets {
 public:
  Tickets(Context& context, const Access& access, const Limits& limits, Holds& holds, Values& values)
      : context_(context), access_(access), limits_(limits), holds_(holds), values_(values) {}

  Outcome serve(Call& call, const wire::Share& share);
  Outcome serve(Call& call, const wire::Claim& claim);

  // The ticket must exist.
  void remove(const std::string& ticket);
  // Removes those whose time to live is over.
  void expire();
  void sponsor_ended(ClientId sponsor);

 private:
  Context& context_;
  const Access& access_;
  const Limits& limits_;
  Holds& holds_;
  Values& values_;
};

}  // namespace tensord::broker
