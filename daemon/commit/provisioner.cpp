#include "daemon/commit/provisioner.hpp"

#include "daemon/common/log.hpp"
#include "wire/failure.hpp"

namespace tensord::daemon {

Provisioner::Provisioner(EventLoop& loop, broker::Broker& broker, const Supervisor& supervisor,
                         const std::vector<Pool>& pools, SegmentStore& segments, LinkStore& links,
                         ConnectionTable& connections, StaleMappings& stale, Task carry_out)
    : broker_(broker),
      supervisor_(supervisor),
      pools_(pools),
      segments_(segments),
      links_(links),
      connections_(connections),
      stale_(stale),
      carry_out_(std::move(carry_out)),
      next_attempt_(loop, [this] { make_postponed(); }) {}

void Provisioner::act_on(const broker::Record& record) {
  if (const auto* added = std::get_if<broker::SegmentAdded>(&record)) {
    if (!segments_.has(added->segment)) make(*added, monotonic_now());  // Otherwise it was imported.
  } else if (const auto* range = std::get_if<broker::RangeAdded>(&record)) {
    commit(*range);
  } else if (const auto* hole = std::get_if<broker::RangeRetired>(&record)) {
    if (hole->punch) segments_.punch(hole->segment, {{{hole->segment, hole->offset}, hole->size}});
  } else if (const auto* removed = std::get_if<broker::ClientRemoved>(&record)) {
    supervisor_.forget(Kept::lifeline, removed->client);
    supervisor_.forget(Kept::ledger, removed->client);
  } else if (const auto* end = std::get_if<broker::EndRemoved>(&record)) {
    links_.remove_end(end->end);
  } else if (const auto* left = std::get_if<broker::LinkLeft>(&record)) {
    links_.close_link(left->link);
  } else if (const auto* link = std::get_if<broker::LinkRemoved>(&record)) {
    links_.remove_link(link->link);
  } else if (const auto* retired = std::get_if<broker::SegmentRetired>(&record)) {
    retire(*retired);
  }
}

void Provisioner::retire(const broker::SegmentRetired& retired) {
  const auto [segment, pool] = retired;
  supervisor_.forget(Kept::segment, segment);
  const std::uint64_t size = segments_.retire(segment);
  std::vector<broker::ClientId> mappers = connections_.announce_retirement(segment);
  if (size != 0 && !pools_[pool].config().traits.discardable) stale_.add(segment, pool, size, std::move(mappers));
  if (broker_.state().pools[pool].cells.taken() == 0) pools_[pool].discard_cells();
}

void Provisioner::make(const broker::SegmentAdded& added, Nanos since) {
  segments_.add(added, pools_[added.pool].provider(), [this, added, since](std::optional<wire::Failure> failure) {
    on_segment(added, since, std::move(failure));
  });
}

void Provisioner::commit(const broker::RangeAdded& added) {
  const broker::PoolId pool = broker_.state().segments.at(added.segment).pool;
  segments_.commit(added, pool, [this, added](const std::optional<wire::Failure>& failure) {
    if (failure) {
      log::warning("cannot add memory: ", failure->message);
      broker_.segment_failed(added.segment, *failure, monotonic_now(), added.range);
    } else {
      broker_.segment_committed(added.segment, monotonic_now(), added.range);
    }
    carry_out_();
  });
}

void Provisioner::make_postponed() {
  for (const auto& [added, since] : std::exchange(postponed_, {})) make(added, since);
}

void Provisioner::on_segment(const broker::SegmentAdded& added, Nanos since, std::optional<wire::Failure> failure) {
  const broker::SegmentId id = added.segment;
  if (failure && failure->code == static_cast<std::uint32_t>(Code::out_of_memory)) {
    if (stale_.memory_is_due(added.pool, since)) {
      postponed_.emplace_back(added, since);
      return next_attempt_.set(std::min(next_attempt_.instant(), monotonic_now() + 2 * kMillisecond));
    }
    failure->message += stale_.who_maps(added.pool);
  }
  try {
    if (!failure) supervisor_.keep(Kept::segment, id, segments_.segment(id).open(true).get());
  } catch (const Error& error) {
    failure = wire::failure_of(error);
  }
  if (failure) {
    log::warning("cannot add a segment: ", failure->message);
    broker_.segment_failed(id, *failure, monotonic_now());
  } else {
    broker_.segment_committed(id, monotonic_now());
  }
  carry_out_();
}

}  // namespace tensord::daemon
