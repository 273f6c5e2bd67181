#pragma once

#include "broker/lifetime/ownership.hpp"
#include "broker/objects/values.hpp"

namespace tensord::broker {

// Values under names. A name changes whole and gets a higher revision each time, and whoever has the old value keeps
// it. Of the callers that want to make a missing name, one is elected and the others wait for its Put.
class Names {
 public:
  Names(Context& context, const Access& access, const Limits& limits, Holds& holds, Ownership& ownership,
        Values& values)
      : context_(context), access_(access), limits_(limits), holds_(holds), ownership_(ownership), values_(values) {}

  Outcome serve(Call& call, const wire::Put& put);
  Outcome serve(Call& call, const wire::Get& get);
  Outcome serve(Call& call, const wire::Remove& request);
  [[nodiscard]] Outcome serve(Call& call, const wire::ListNames& list) const;
  void serve(ClientId client, const wire::Resign& resigned) { resign(client, resigned.name); }

  // The name must exist.
  void remove(const std::string& name);
  // Removes those whose time to live is over.
  void expire();
  // If the client was elected to make the name, another caller now can be.
  void resign(ClientId client, const std::string& name);

 private:
  wire::Found grant(const Call& call, const wire::Get& get, const Name& name);
  wire::Elected elect(const Call& call, const std::string& name);

  Context& context_;
  const Access& access_;
  const Limits& limits_;
  Holds& holds_;
  Ownership& ownership_;
  Values& values_;
};

}  // namespace tensord::broker
