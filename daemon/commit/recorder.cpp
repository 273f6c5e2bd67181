#include "daemon/commit/recorder.hpp"

#include <cstdlib>

#include "daemon/common/log.hpp"

namespace tensord::daemon {
namespace {

template <class Write>
void or_abort(Write write) {
  try {
    write();
  } catch (const Error& error) {
    log::warning(error.what());
    std::abort();
  }
}

}  // namespace

Recorder::Recorder(EventLoop& loop, std::optional<journal::Journal> journal, RevisionMarks revisions)
    : loop_(loop), journal_(std::move(journal)), revisions_(std::move(revisions)) {}

void Recorder::write_down(const std::vector<broker::Record>& records, const broker::State& state) {
  if (revisions_.cover(state.last_revision)) loop_.work([this] { revisions_.flush(); });
  if (journal_ && !records.empty()) or_abort([&] { journal_->append(records, state); });
}

void Recorder::write_down(std::vector<journal::PoolIdentity> pools, const broker::State& state) {
  if (journal_) or_abort([&] { journal_->begin(std::move(pools), state); });
}

}  // namespace tensord::daemon
