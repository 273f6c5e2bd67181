#pragma once

#include "broker/lifetime/ownership.hpp"
#include "broker/objects/limit_evictor.hpp"
#include "broker/objects/values.hpp"

namespace tensord::broker {

// Values under names. A name changes whole and gets a higher revision each time, and whoever has the old value keeps
// it. Of the callers that want to make a missing name, one is elected and the others wait for its Put.
class Names {
 public:
  Names(Context& context, const Access& access, Holds& holds, Ownership& ownership, Values& values,
        LimitEvictor& limit_evictor)
      : context_(context),
        access_(access),
        holds_(holds),
        ownership_(ownership),
        values_(values),
        limit_evictor_(limit_evictor) {}

  Outcome serve(Call& call, const wire::Put& put);
  Outcome serve(Call& call, const wire::Get& get);
  Outcome serve(Call& call, const wire::Remove& request);
  [[nodiscard]] Outcome serve(Call& call, const wire::ListNames& list) const;
  void serve(ClientId client, const wire::Resign& resigned) { resign(client, resigned.name); }

  // The two halves of a Get that finds its name.
  wire::Found grant(const Call& call, const Name& name, bool writable);
  void note_use(const std::string& key, const Name& name);
  // The name must exist.
  void remove(const std::string& name) { remove_name(context_, holds_, name); }
  // Removes those whose time to live is over.
  void expire();
  // If the client was elected to make the name, another caller now can be.
  void resign(ClientId client, const std::string& name);

 private:
  void require_writable(const Call& call, const std::string& key, const Name& name) const;
  wire::Elected elect(const Call& call, const std::string& name);

  Context& context_;
  const Access& access_;
  Holds& holds_;
  Ownership& ownership_;
  Values& values_;
  LimitEvictor& limit_evictor_;
};

}  // namespace tensord::broker
