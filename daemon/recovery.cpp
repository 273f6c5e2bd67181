// Matching what the journal says with the descriptors that came from the store.

#include <set>

#include "daemon/common/log.hpp"
#include "daemon/server.hpp"

namespace tensord::daemon {

// Returns those that the store has lost.
std::set<broker::SegmentId> Server::recover_segments(const broker::State& state) {
  std::set<broker::SegmentId> lost;
  std::set<std::string> posix_names;
  for (const auto& [id, segment] : state.segments) {
    if (!segment.committed) continue;
    if (Fd file = supervisor_.take(Kept::segment, id)) {
      segments_.adopt(id, pools_[segment.pool].provider().adopt(std::move(file)), segment.size);
      posix_names.insert(segments_.segment(id).shm_name());
    } else {
      lost.insert(id);
    }
  }
  remove_posix_segments(place_.identity(), posix_names);
  return lost;
}

void Server::recover(broker::State state, bool restarted) {
  broker::RecoveredResources remains{.links = links_.recover(state.channels), .lost = recover_segments(state)};
  std::map<broker::ClientId, MappedFile> unreachable;
  for (const auto& [id, client] : state.clients) {
    Fd socket = supervisor_.take(Kept::lifeline, id);
    Fd ledger = supervisor_.take(Kept::ledger, id);
    if (!socket || !ledger) {
      remains.ledgers[id] = shared::Ledger((unreachable[id] = MappedFile::zeros(shared::kLedgerBytes)).data());
      // It may be alive, so what it holds is never given out again. Nor is it punched out.
      for (const broker::Hold& hold : client.holds) {
        if (hold.live()) remains.in_doubt.insert(state.buffers.at(hold.part.buffer).place.segment);
      }
      continue;
    }
    auto& lifeline = clients_[id].lifeline = std::make_unique<Lifeline>(std::move(socket), ledger);
    lifeline->watch(loop_, [this, id = id] { on_lifeline(id); });
    remains.ledgers[id] = lifeline->ledger();
  }
  supervisor_.forget_the_rest();
  for (const broker::SegmentId segment : remains.in_doubt) segments_.spare(segment);

  if (!remains.lost.empty() || !unreachable.empty()) {
    log::warning("the descriptor store has dropped ", remains.lost.size(), " segments and ", unreachable.size(),
                 " clients, which are lost; FDSTORE must not be above the unit's FileDescriptorStoreMax");
  }
  const Nanos now = monotonic_now();
  broker_.recover(std::move(state), remains, now);
  for (const auto& [id, ledger] : unreachable) broker_.remove_client(id, now);
  carry_out();

  // Those who died meanwhile are gone before anyone is served.
  std::vector<broker::ClientId> known;
  known.reserve(clients_.size());
  for (const auto& [id, client] : clients_) known.push_back(id);
  for (const broker::ClientId id : known) {
    if (catch_up(id)) end_unless_alive(id);
  }
  if (restarted) {
    const broker::State& recovered = broker_.state();
    log::info("took over ", recovered.names.size(), " names, ", recovered.tickets.size(), " tickets and ",
              recovered.clients.size(), " clients");
  }
}

// If the journal cannot take them, this daemon must not go on. The next one starts from before the event.
void Server::write_down(const std::vector<broker::Record>& records) {
  if (revisions_.cover(broker_.state().last_revision)) loop_.work([this] { revisions_.flush(); });
  try {
    if (journal_ && !records.empty()) journal_->append(records, broker_.state());
  } catch (const Error& error) {
    log::warning(error.what());
    std::abort();
  }
}

void Server::beat() {
  if (supervisor_.heartbeat() == kNever) return;
  supervisor_.tell("WATCHDOG=1");
  heartbeat_.set(monotonic_now() + supervisor_.heartbeat());
  await_keeper();
}

void Server::await_keeper() {
  if (keeper_watch_ && supervisor_.keeper()->is_behind()) keeper_watch_->await_writable();
}

// If room is not what it lacks, it tries again after the next event.
void Server::on_room_at_keeper() {
  if (supervisor_.keeper()->catch_up()) await_keeper();
}

}  // namespace tensord::daemon
