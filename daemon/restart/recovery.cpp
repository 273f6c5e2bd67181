#include "daemon/restart/recovery.hpp"

#include "daemon/common/log.hpp"

namespace tensord::daemon {

void Recovery::run(broker::State state, const std::string& identity, bool restarted) {
  found_.links = parts_.links.recover(state.channels);
  recover_segments(state, identity);
  recover_clients(state);
  parts_.supervisor.forget_the_rest();
  for (const broker::SegmentId segment : found_.in_doubt) parts_.segments.spare(segment);
  if (!found_.lost.empty() || !unreachable_.empty()) {
    log::warning("the descriptor store has dropped ", found_.lost.size(), " segments and ", unreachable_.size(),
                 " clients, which are lost; FDSTORE must not be above the unit's FileDescriptorStoreMax");
  }

  const Nanos now = monotonic_now();
  parts_.broker.recover(std::move(state), found_, now);
  for (const auto& [id, ledger] : unreachable_) parts_.broker.remove_client(id, now);
  parts_.committer.carry_out();

  // Those who died meanwhile are gone before anyone is served.
  parts_.clients.catch_up_with_all();
  if (restarted) {
    const broker::State& recovered = parts_.broker.state();
    log::info("took over ", recovered.name_count(), " names, ", recovered.tickets.size(), " tickets and ",
              recovered.clients.size(), " clients");
  }
}

void Recovery::recover_segments(const broker::State& state, const std::string& identity) {
  std::set<std::string> posix_names;
  for (const auto& [id, segment] : state.segments) {
    if (!segment.committed) continue;
    if (Fd file = parts_.supervisor.take(Kept::segment, id)) {
      parts_.segments.adopt(id, *parts_.pools[segment.pool].provider(), std::move(file), segment.size);
      posix_names.insert(parts_.segments.segment(id).shm_name());
      // The daemon before may have died before it had punched them.
      if (!segment.may_be_locked_whole())
        parts_.segments.punch(id, state.pools[segment.pool].sparse.holes.in_segment(id));
    } else {
      found_.lost.insert(id);
    }
  }
  remove_posix_segments(identity, posix_names);
}

void Recovery::recover_clients(const broker::State& state) {
  for (const auto& [id, client] : state.clients) {
    const Fd socket = parts_.supervisor.take(Kept::lifeline, id);
    Fd ledger = parts_.supervisor.take(Kept::ledger, id);
    if (socket && ledger) {
      found_.ledgers[id] = parts_.clients.take_over(id, socket, ledger);
      continue;
    }
    found_.ledgers[id] = shared::Ledger((unreachable_[id] = MappedFile::zeros(shared::kLedgerBytes)).data());
    // It may be alive, so what it holds is never given out again. Nor is it punched out.
    for (const broker::Hold& hold : client.holds) {
      if (hold.live()) found_.in_doubt.insert(state.buffers.at(hold.part.buffer).place.segment);
    }
  }
}

}  // namespace tensord::daemon
