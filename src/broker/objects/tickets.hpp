#pragma once

#include "broker/objects/limit_evictor.hpp"
#include "broker/objects/values.hpp"

namespace tensord::broker {

// Values under secret tickets. A ticket holds its buffers until its claims are used up or its time to live is over.
// That time starts only when its sponsor ends, if it has one, and starts again with each claim of that sponsor's
// tickets.
class Tickets {
 public:
  Tickets(Context& context, const Access& access, Holds& holds, Values& values, LimitEvictor& limit_evictor)
      : context_(context), access_(access), holds_(holds), values_(values), limit_evictor_(limit_evictor) {}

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
  Holds& holds_;
  Values& values_;
  LimitEvictor& limit_evictor_;
};

}  // namespace tensord::broker
