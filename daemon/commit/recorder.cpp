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
  take_steps();
}

// One in each round of the loop, so that requests are served in between.
void Recorder::take_steps() {
  if (!journal_ || !journal_->has_steps() || std::exchange(step_is_posted_, true)) return;
  loop_.post([this] {
    step_is_posted_ = false;
    if (journal_) or_abort([this] { journal_->step(); });
    take_steps();
  });
}

void Recorder::write_down(std::vector<journal::PoolIdentity> pools, const broker::State& state) {
  if (journal_) or_abort([&] { journal_->begin(std::move(pools), state); });
}

}  // namespace tensord::daemon
