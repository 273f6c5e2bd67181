#pragma once

#include <optional>

#include "daemon/commit/revision_marks.hpp"
#include "daemon/io/event_loop.hpp"
#include "journal/journal.hpp"

namespace tensord::daemon {

// Writes down what the next daemon must know: each event's records in the journal, and a mark above the revisions given
// so far. Once write_down() has returned, a crash cannot undo the event. For the loop's thread.
class Recorder {
 public:
  // There is no journal if nothing would outlive the daemon.
  Recorder(EventLoop& loop, std::optional<journal::Journal> journal, RevisionMarks revisions);

  // `state` is the one that the records have led to. If the journal cannot take them it aborts, and the next daemon
  // starts from before the event.
  void write_down(const std::vector<broker::Record>& records, const broker::State& state);
  // The same for the list of pools, between events.
  void write_down(std::vector<journal::PoolIdentity> pools, const broker::State& state);
  // For when the socket's folder has been wiped.
  void restore_marks() const { revisions_.restore(); }

 private:
  void take_steps();

  EventLoop& loop_;
  std::optional<journal::Journal> journal_;
  RevisionMarks revisions_;
  bool step_is_posted_ = false;
};

}  // namespace tensord::daemon
