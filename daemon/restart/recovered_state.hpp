#pragma once

#include "daemon/commit/revision_marks.hpp"
#include "daemon/memory/pool.hpp"
#include "daemon/supervisor/supervisor.hpp"
#include "journal/journal.hpp"

namespace tensord::daemon {

// What a daemon starts from: nothing, or what the one before it left.
struct RecoveredState {
  RevisionMarks revisions;
  // None without a store, since nothing would outlive the daemon.
  std::optional<journal::Journal> journal;
  bool restarted = false;
  broker::State state{0};
  std::vector<Pool> pools;
};

// Reads the journal and opens the pools. If it throws, the journal and the store still have all that they had.
//
// Clients and records know a pool by its number, so each keeps the one it had, whatever the config's order. One that
// the config no longer has stays, with no capacity and no rights, for what is still in it.
RecoveredState recover_state(const Config& config, const std::string& identity, Supervisor& supervisor,
                             RevisionMarks revisions);

}  // namespace tensord::daemon
