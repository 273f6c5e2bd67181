#pragma once

#include "broker/lifetime/holds.hpp"
#include "broker/policy/limits.hpp"

namespace tensord::broker {

// Turns a client's holds into a value that a name, a ticket or a gradient can store, and such a value back into holds.
// A value is opaque: only its size is checked. Nobody gains a right that the stored value or their user lacks.
class Values {
 public:
  Values(const Context& context, const Access& access, const Limits& limits, Holds& holds)
      : context_(context), access_(access), limits_(limits), holds_(holds) {}

  // Throws unless the caller has all of its holds.
  StoredValue resolve(const Call& call, const wire::Value& value);
  // Comes before the record that stores it.
  void mark_shared(const Call& call, const wire::Value& value);
  // A new hold on each part, writable where that is asked for and allowed.
  wire::Found grant(const Call& call, const StoredValue& value, bool writable);

 private:
  const Context& context_;
  const Access& access_;
  const Limits& limits_;
  Holds& holds_;
};

}  // namespace tensord::broker
