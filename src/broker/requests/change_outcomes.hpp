#pragma once

#include "broker/disk/spiller.hpp"
#include "broker/objects/name_editor.hpp"
#include "broker/requests/once_only.hpp"

namespace tensord::broker {

// Ends the changes that a disk has carried out or refused, and answers the requests that they were for.
class ChangeOutcomes {
 public:
  ChangeOutcomes(Context& context, Holds& holds, const Disks& disks, Copies& copies, Spiller& spiller,
                 NameEditor& editor, OnceOnly& once_only)
      : context_(context),
        holds_(holds),
        disks_(disks),
        copies_(copies),
        spiller_(spiller),
        editor_(editor),
        once_only_(once_only) {}

  // A drop that has failed stays, to be tried again. So is a change for which evictable copies can make room.
  void end(ChangeId id, const std::optional<wire::Failure>& failure, bool in_doubt);
  // For a change that a stalled disk is in the middle of. Its client need not wait, but it may yet take effect.
  void give_up_waiting(ChangeId id);

 private:
  void erase_rows_of(const Change& change);
  void wake_waiters_of(ChangeId id);

  Context& context_;
  Holds& holds_;
  const Disks& disks_;
  Copies& copies_;
  Spiller& spiller_;
  NameEditor& editor_;
  OnceOnly& once_only_;
};

}  // namespace tensord::broker
