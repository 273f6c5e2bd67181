#pragma once

#include "broker/lifetime/holds.hpp"
#include "broker/policy/limits.hpp"
#include "broker/pools/segments.hpp"

namespace tensord::broker {

// Lets clients page-lock memory of sparse segments. Until such a client ends, what is committed in the segment stays
// just as it is.
class Pins {
 public:
  Pins(Context& context, const Limits& limits, Segments& segments, const Holds& holds)
      : context_(context), limits_(limits), segments_(segments), holds_(holds) {}

  Outcome serve(Call& call, const wire::Pin& pin);
  void end_all_of(ClientId client);

 private:
  Context& context_;
  const Limits& limits_;
  Segments& segments_;
  const Holds& holds_;
};

}  // namespace tensord::broker
