#include "broker/broker.hpp"

#include <algorithm>

namespace tensord::broker {

Broker::Broker(Settings settings) : context_(std::move(settings)) {}

void Broker::begin_event(Nanos now) {
  context_.set_now(now);
  tickets_.expire();
  names_.expire();
  collector_.free_unheld_buffers();
}

void Broker::finish_event() {
  do {
    collector_.free_unheld_buffers();
  } while (dispatcher_.serve_next_due());
  allowances_.review();
}

template <class Step>
void Broker::event(Nanos now, const Step& step) {
  begin_event(now);
  step();
  finish_event();
}

void Broker::recover(State state, const RecoveredResources& resources, Nanos now) {
  context_.set_now(now);
  recovery_.restore(std::move(state), resources);
  begin_event(now);
  recovery_.sort_empty_segments(resources.lost);
  finish_event();
}

void Broker::publish() {
  buffer_maker_.publish();
  loans_.publish();
  arrivals_.publish();
}

void Broker::admit_connection(const Peer& peer, std::uint64_t of_user, std::uint64_t in_all, Nanos now) {
  begin_event(now);
  arrivals_.admit_connection(peer, of_user, in_all);
}

ClientId Broker::add_client(const Peer& peer, const std::string& secret, shared::Ledger ledger, Nanos now,
                            bool knows_sparse) {
  begin_event(now);
  return arrivals_.add(peer, secret, ledger, knows_sparse);
}

ClientId Broker::fork_client(ClientId parent, const wire::Fork& fork, shared::Ledger ledger, Nanos now) {
  begin_event(now);
  inheritance_.finish_with(parent);
  const ClientId child = arrivals_.fork(parent, fork, ledger);
  finish_event();
  return child;
}

void Broker::continue_fork(ClientId child, Nanos now) {
  event(now, [&] { inheritance_.step(child); });
}

ClientId Broker::resume_client(const Peer& peer, const std::string& secret, Nanos now) {
  begin_event(now);
  return arrivals_.resume(peer, secret);
}

bool Broker::end_some_holds(ClientId client, Nanos now) {
  begin_event(now);
  inheritance_.finish_with(client);
  const bool has_more = departures_.end_some_holds(client);
  finish_event();
  return has_more;
}

void Broker::remove_client(ClientId client, Nanos now) {
  begin_event(now);
  inheritance_.finish_with(client);
  departures_.remove(client);
  finish_event();
}

void Broker::handle(ClientId client, wire::Request request, Nanos now) {
  begin_event(now);
  ++context_.counters().requests;
  // An empty Release only has the server read the lifeline, and is what follows a Fork.
  if (const auto* release = std::get_if<wire::Release>(&request.call); release == nullptr || !release->holds.empty())
    inheritance_.finish_with(client);
  once_only_.acknowledge(client, request.received);
  // Those who waited for what it has released come before this request.
  holds_.collect_releases(client);
  finish_event();
  dispatcher_.receive(client, std::move(request));
  finish_event();
}

void Broker::handle_release_signal(ClientId client, Nanos now) {
  begin_event(now);
  loans_.check_later_for(client);
  holds_.collect_releases(client);
  finish_event();
}

void Broker::segment_committed(SegmentId segment, Nanos now, RangeId range) {
  begin_event(now);
  const PoolId pool = context_.segment(segment).pool;
  segments_.committed(segment, range);
  // The call that asked for it goes first. If that has gone meanwhile, the segment is there for the others.
  finish_event();
  context_.waits().wake({Topic::Kind::room, pool});
  finish_event();
}

void Broker::segment_failed(SegmentId segment, const wire::Failure& failure, Nanos now, RangeId range) {
  event(now, [&] { segments_.failed(segment, range, failure); });
}

void Broker::set_disk_status(PoolId pool, DiskStatus status, Nanos now) {
  event(now, [&] { disks_.set_status(pool, std::move(status)); });
}

void Broker::forget_disk(PoolId pool, Nanos now) {
  event(now, [&] { catalogues_.forget(pool); });
}

void Broker::add_copies(PoolId pool, std::vector<CopySet> copies, Nanos now) {
  event(now, [&] {
    catalogues_.add(pool, std::move(copies));
    names_.expire();
  });
}

void Broker::catalogue_read(PoolId pool, std::uint64_t visit, DiskStatus status, Nanos now) {
  event(now, [&] {
    catalogues_.finish(pool, visit);
    disks_.set_status(pool, std::move(status));
  });
}

void Broker::change_ended(ChangeId change, const std::optional<wire::Failure>& failure, Nanos now, bool in_doubt) {
  event(now, [&] {
    change_outcomes_.end(change, failure, in_doubt);
    // Its names may have run out while they were being written.
    names_.expire();
  });
}

void Broker::read_ended(std::uint64_t revision, const std::optional<wire::Failure>& failure, bool damaged, Nanos now) {
  event(now, [&] { fetches_.finish(revision, failure, damaged); });
}

void Broker::advance(Nanos now) {
  begin_event(now);
  if (now >= segments_.next_aging()) reclaimer_.age();
  finish_event();
}

void Broker::reconfigure(const std::vector<PoolConfig>& pools, const UserLimits& limits, Nanos linger, Nanos now) {
  begin_event(now);
  context_.reconfigure(pools, limits, linger);
  reclaimer_.enforce_settings();
  context_.waits().wake_all();
  channels_.tell_all_ends();
  finish_event();
}

void Broker::set_pools(std::vector<PoolConfig> pools, std::vector<shared::ControlCell*> control_tables) {
  const bool has_grown = pools.size() > context_.pool_count();
  context_.set_pools(std::move(pools), std::move(control_tables));
  context_.waits().wake({Topic::Kind::pools});
  // A sender lends only from the pools that its links' rights list.
  if (has_grown) channels_.tell_all_ends();
}

MetricsSnapshot Broker::metrics(const Peer& asker, Nanos now) {
  begin_event(now);
  MetricsSnapshot snapshot = status_report_.metrics(asker);
  finish_event();
  return snapshot;
}

Nanos Broker::next_deadline() const {
  const auto first = [](const auto& expiries) { return expiries.empty() ? kNever : expiries.begin()->first; };
  return std::min({context_.waits().next_deadline(), first(state().ticket_expiries), first(state().name_expiries),
                   first(state().disks.expiries), segments_.next_aging()});
}

wire::Welcome Broker::welcome(ClientId client) const { return arrivals_.welcome(client); }

}  // namespace tensord::broker
