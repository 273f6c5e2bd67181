#include "daemon/commit/provisioner.hpp"

#include "daemon/common/log.hpp"
#include "wire/failure.hpp"

namespace tensord::daemon {

Provisioner::Provisioner(broker::Broker& broker, const Supervisor& supervisor, const std::vector<Pool>& pools,
                         SegmentStore& segments, LinkStore& links, ConnectionTable& connections, Task carry_out)
    : broker_(broker),
      supervisor_(supervisor),
      pools_(pools),
      segments_(segments),
      links_(links),
      connections_(connections),
      carry_out_(std::move(carry_out)) {}

void Provisioner::act_on(const broker::Record& record) {
  if (const auto* added = std::get_if<broker::SegmentAdded>(&record)) {
    if (segments_.has(added->segment)) return;  // It was imported.
    segments_.add(
        added->segment, added->pool, pools_[added->pool].provider(), added->size,
        [this, id = added->segment](std::optional<wire::Failure> failure) { on_segment(id, std::move(failure)); });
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
    supervisor_.forget(Kept::segment, retired->segment);
    segments_.retire(retired->segment);
    connections_.announce_retirement(retired->segment);
    if (broker_.state().pools[retired->pool].cells.taken() == 0) pools_[retired->pool].discard_cells();
  }
}

void Provisioner::on_segment(broker::SegmentId id, std::optional<wire::Failure> failure) {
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
