#pragma once

#include "broker/lifetime/ownership.hpp"
#include "broker/objects/limit_evictor.hpp"
#include "broker/objects/values.hpp"

namespace tensord::broker {

// Puts and removes names. A name changes whole and gets a higher revision each time, and whoever has the old value
// keeps it. A change that must reach a disk takes effect only once it is durable there, and otherwise not at all.
class NameEditor {
 public:
  // The edits of one request that are to take effect together, once a disk has them. It stays empty until one needs
  // that, and all later ones then join it.
  struct Draft {
    Change change;
    bool may_begin = true;  // Not after an edit that has taken effect already.
    std::set<std::string_view> names;
    Copies::Need need;
    std::uint64_t puts = 0;
  };

  NameEditor(Context& context, const Access& access, Holds& holds, Disks& disks, Copies& copies, Ownership& ownership,
             Values& values, LimitEvictor& limit_evictor)
      : context_(context),
        access_(access),
        holds_(holds),
        disks_(disks),
        copies_(copies),
        ownership_(ownership),
        values_(values),
        limit_evictor_(limit_evictor) {}

  Outcome serve(Call& call, const wire::Put& request);
  Outcome serve(Call& call, const wire::Remove& request);
  Outcome serve(Call& call, const wire::Persist& request);
  void serve(ClientId client, const wire::Resign& resigned) { resign(client, resigned.name); }

  // Each makes its edit or adds it to the draft, and returns Published with the new or the removed revision, which is 0
  // for a missing name. After any other outcome it has done neither.
  Outcome put(Call& call, const wire::Put& put, Draft& draft);
  Outcome remove(Call& call, const std::string& name, Draft& draft);
  // The outcome of a request whose edits are all made or drafted.
  Outcome finish(const Call& call, Draft& draft, wire::Result answer);

  // For a request's change that has ended.
  void apply(const Change& change);
  void undo(const Change& change);

  // If the client was elected to make the name, another caller now can be.
  void resign(ClientId client, const std::string& name);

 private:
  struct Retention {
    Nanos expiry = kNever;
    bool evictable = false;
    bool persistent = false;
  };

  std::optional<Wait> join(Call& call, const std::string& name, std::optional<PoolId> disk, Draft& draft);
  [[nodiscard]] Retention retention_for(const wire::Put& put) const;
  void require_revision(const wire::Put& put, std::uint64_t present) const;
  void require_that_it_can_persist(const StoredValue& value) const;
  void make_room_on_disk(const std::string& name, const StoredValue& value, Draft& draft);
  void add(ChangeItem item, std::string_view name, std::optional<PoolId> disk, ClientId client, Draft& draft);
  void apply(ClientId client, PoolId disk, ChangeItem item);

  Context& context_;
  const Access& access_;
  Holds& holds_;
  Disks& disks_;
  Copies& copies_;
  Ownership& ownership_;
  Values& values_;
  LimitEvictor& limit_evictor_;
};

}  // namespace tensord::broker
