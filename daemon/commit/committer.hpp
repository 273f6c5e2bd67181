#pragma once

#include "daemon/commit/provisioner.hpp"
#include "daemon/commit/recorder.hpp"
#include "daemon/commit/reply_sender.hpp"
#include "daemon/commit/timekeeper.hpp"
#include "daemon/disk/disk_set.hpp"
#include "daemon/memory/memory_monitor.hpp"
#include "daemon/supervisor/supervisor_watch.hpp"

namespace tensord::daemon {

// Carries out what the broker has decided, in the one order that makes a crash at any point harmless:
//
// 1. Whoever brings a new descriptor has put it into the store, before the record that needs it.
// 2. The records go into the journal. From here on the event has happened.
// 3. What cannot be undone follows: shared words change, memory is freed, disks are written, and descriptors leave the
// store.
// 4. The answers go to their clients.
//
// So no client learns of something that the next daemon lacks, and that one finds at worst descriptors that no record
// needs. For the loop's thread.
class Committer {
 public:
  struct Parts {
    broker::Broker& broker;
    LinkStore& links;
    Recorder& recorder;
    Provisioner& provisioner;
    DiskSet& disks;
    ReplySender& replies;
    MemoryMonitor& memory;
    SupervisorWatch& supervisor;
    Timekeeper& timekeeper;
  };
  explicit Committer(const Parts& parts) : parts_(parts) {}

  // Call it after each event of the broker's. It empties the broker's output.
  void carry_out();

 private:
  Parts parts_;
};

}  // namespace tensord::daemon
