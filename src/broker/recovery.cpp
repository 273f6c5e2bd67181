// The daemon before may have been killed in the middle of an event. That event's records are lost, and no answer to it
// has left, but the ledger words that it had changed stay changed:
//   - A grant is a word that its client never heard of. The slot's next grant overwrites it.
//   - An ended hold reads as gone. It ends again here, and so does a release whose notice in the ring has been taken.
//   - A flag that was set only costs a message. kElsewhere may have been cleared, and is set again here.
// What cannot be undone in this way is left to publish().

#include <algorithm>

#include "broker/broker.hpp"
#include "shared/control.hpp"

namespace tensord::broker {

void Broker::publish() {
  for (const BufferId id : cells_to_reset_) {
    const auto buffer = state_.buffers.find(id);
    if (buffer != state_.buffers.end()) settings_.control_tables[buffer->second.pool][buffer->second.cell].reset();
  }
  cells_to_reset_.clear();
  for (const auto& [lane, loan, seen] : std::exchange(relays_ended_, {})) {
    if (const std::optional<shared::Lane> found = lane_of(lane)) found->loans[loan].end_relay(seen);
  }
  for (const Record& record : output_.records) {
    const auto* added = std::get_if<ClientAdded>(&record);
    if (added == nullptr || !ledgers_.contains(added->client)) continue;
    ledgers_.at(added->client).header().lock_token.store(added->lock_token, std::memory_order_release);
  }
  for (const auto& [parent, number] : std::exchange(forks_handled_, {})) {
    if (ledgers_.contains(parent)) ledgers_.at(parent).header().forks_done.store(number, std::memory_order_release);
  }
}

void Broker::recover(State state, const RecoveredResources& remains, Nanos now) {
  const std::set<SegmentId>& lost = remains.lost;
  state_ = std::move(state);
  ledgers_ = remains.ledgers;
  // Before any hold ends, since its loans may have to be pinned.
  for (const auto& [link, memory] : remains.links) attach_link(link, memory);
  now_ = now;
  for (const std::set<SegmentId>* segments : {&lost, &remains.in_doubt}) {
    for (const SegmentId segment : *segments) taint(segment);
  }
  for (const auto& entry : state_.clients) reconcile(entry.first);
  reconcile_loans();
  if (!lost.empty()) remove_anchors_in(lost);
  begin_event(now);

  for (const auto& [id, segment] : std::map(state_.segments)) {
    if (segment.buffers > 0) continue;
    const PoolConfig& config = settings_.pools[segment.pool];
    if (!segment.committed || lost.contains(id) || config.traits.foreign ||
        state_.pools[segment.pool].reserved > config.capacity) {
      retire(id);
    } else {
      emptied_since_aging_.insert(id);
    }
  }
  if (!state_.segments.empty()) start_aging();
  finish_event();
}

void Broker::reconcile(ClientId client) {
  const shared::Ledger ledger = ledgers_.at(client);
  ledger.header().lock_token.store(state_.clients.at(client).lock_token, std::memory_order_release);
  for_each_hold(client, [&](const Hold& hold) {
    const Buffer& buffer = state_.buffers.at(hold.part.buffer);
    const shared::HoldWord seen = ledger.read(hold.id);
    // The lost event may have been the death of this writer.
    if (seen.state == shared::HoldState::gone && hold.part.writable &&
        !settings_.pools[buffer.pool].traits.reusable_after_writer_death) {
      taint(buffer.place.segment);
    }
    if (seen.state != shared::HoldState::cached && revoke(client, hold.id, seen)) return;
    if (buffer.daemon_refs > 0 || buffer.holds.size() > 1) ledger.set_flags(hold.id, shared::kElsewhere);
    // From its cache, a writer that the config no longer has would go on allocating without asking.
    if (hold.part.writable && (settings_.pools[buffer.pool].removed || !may_write(client, buffer.pool))) {
      watch(client, hold.id);
    }
  });
  ledger.header().revocations.fetch_add(1, std::memory_order_release);
}

// Nudges and wake-ups may have been lost, and so may the ending of a relay whose pin has gone.
void Broker::reconcile_loans() {
  for (const auto& entry : state_.channels.by_lender) {
    const LaneId lane = entry.second;
    for_each_loan(lane, [&](const auto& /*lane*/, std::uint32_t index, const shared::LoanCopy& loan) {
      if (loan.word.taken_over()) end_relay(lane, index, loan.word.position());
    });
  }
  for (const auto& entry : state_.channels.links) leftovers_.add(entry.first);
  collect_all_returns();
  tell_all_ends();
}

void Broker::taint(SegmentId segment) {
  if (const Segment& found = state_.segments.at(segment); found.buffers > 0 && !found.tainted)
    commit(SegmentTainted{segment});
}

// Those who have these segments mapped keep their holds, but nobody else can map them any more.
void Broker::remove_anchors_in(const std::set<SegmentId>& lost) {
  const auto remove_lost = [&](const auto& anchors, auto value_of, auto remove) {
    for (auto next = anchors.begin(); next != anchors.end();) {
      const auto& [key, entry] = *next++;
      const StoredValue value{value_of(entry).parts};
      const auto is_lost = [&](const Part& part) {
        return lost.contains(state_.buffers.at(part.buffer).place.segment);
      };
      if (std::none_of(value.parts.begin(), value.parts.end(), is_lost)) continue;
      commit(remove(key));
      unanchored(value);
    }
  };
  remove_lost(state_.names, std::mem_fn(&Name::value), [](const std::string& name) { return NameRemoved{name}; });
  remove_lost(state_.tickets, std::mem_fn(&Ticket::value), [](const std::string& key) { return TicketRemoved{key}; });
  remove_lost(state_.gradients, std::identity(), [](GradientKey key) { return GradientRemoved{key}; });
}

bool Broker::take_one_way(ClientId client, std::uint64_t number) {
  if (number <= state_.clients.at(client).last_one_way) return false;
  commit(NoticeTaken{client, number});
  return true;
}

}  // namespace tensord::broker
