#include "daemon/commit/recorder.hpp"

#include <cstdlib>

#include "daemon/common/log.hpp"

namespace tensord::daemon {

Recorder::Recorder(EventLoop& loop, std::optional<journal::Journal> journal, RevisionMarks revisions)
    : loop_(loop), journal_(std::move(journal)), revisions_(std::move(revisions)) {}

void Recorder::write_down(const std::vector<broker::Record>& records, const broker::State& state) {
  if (revisions_.cover(state.last_revision)) loop_.work([this] { revisions_.flush(); });
  try {
    if (journal_ && !records.empty()) journal_->append(records, state);
  } catch (const Error& error) {
    log::warning(error.what());
    std::abort();
  }
}

}  // namespace tensord::daemon
