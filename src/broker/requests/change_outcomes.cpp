#include "broker/requests/change_outcomes.hpp"

#include "base/fail.hpp"
#include "wire/failure.hpp"

namespace tensord::broker {

void ChangeOutcomes::end(ChangeId id, const std::optional<wire::Failure>& failure, bool in_doubt) {
  const Change change = context_.state().disks.changes.at(id);
  const auto refusal = [&] {
    return wire::Failure{failure->code, cat(disks_.label(change.pool), ": ", failure->message)};
  };
  if (failure && change.kind == Change::Kind::drop)
    return context_.waits().wake_refused({Topic::Kind::changed_name, id}, refusal());

  const bool is_full = failure && failure->code == static_cast<std::uint32_t>(Code::out_of_memory);
  if (is_full && !in_doubt && copies_.make_way_for(change)) {
    context_.commit(ChangeEnded{id});
    copies_.begin(change);
    return wake_waiters_of(id);
  }

  // Its references go last, or the buffers would be taken for unheld.
  if (change.kind == Change::Kind::spill) spiller_.finish(change, !failure);
  if (change.kind == Change::Kind::request && !failure) editor_.apply(change);
  context_.commit(ChangeEnded{id});
  StoredValue held;
  for (const ChangeItem& item : change.items) {
    if (item.entry) held.parts.insert(held.parts.end(), item.entry->value.parts.begin(), item.entry->value.parts.end());
  }
  if (change.kind == Change::Kind::request && failure) editor_.undo(change);
  if (failure && in_doubt) erase_rows_of(change);
  holds_.daemon_refs_dropped(held);

  wake_waiters_of(id);
  context_.waits().wake({Topic::Kind::room, change.pool});
  if (change.kind == Change::Kind::request && context_.state().clients.contains(change.client))
    once_only_.answer_deferred(change.client, change.request, failure ? refusal() : change.answer);
}

// Or a later removal, which knows of no copy, would leave them to be found after a full stop.
void ChangeOutcomes::erase_rows_of(const Change& change) {
  std::vector<ChangeItem> rows;
  for (const ChangeItem& item : change.items) {
    if (!item.writes || !item.entry) continue;
    const Copy* copy = context_.state().disks.copy_of(item.name);
    if (copy == nullptr || copy->revision != item.entry->revision)
      rows.push_back({.name = item.name, .erases = item.entry->revision});
  }
  copies_.erase(change.pool, std::move(rows));
}

void ChangeOutcomes::wake_waiters_of(ChangeId id) {
  context_.waits().wake({Topic::Kind::change, id});
  context_.waits().wake({Topic::Kind::changed_name, id});
}

void ChangeOutcomes::give_up_waiting(ChangeId id) {
  const Change& change = context_.state().disks.changes.at(id);
  const auto client = context_.state().clients.find(change.client);
  // A client of 0.1.0 takes any failure to mean that it may go on writing.
  if (client == context_.state().clients.end() || !client->second.knows_sparse) return;
  once_only_.answer_deferred(
      change.client, change.request,
      wire::failure_of(Code::unavailable,
                       cat(disks_.label(change.pool),
                           " does not answer, and the change may yet take effect; see the kernel's log")));
}

}  // namespace tensord::broker
