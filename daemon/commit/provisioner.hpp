#pragma once

#include "broker/broker.hpp"
#include "daemon/commit/stale_mappings.hpp"
#include "daemon/memory/link_store.hpp"
#include "daemon/memory/pool.hpp"
#include "daemon/memory/segment_store.hpp"

namespace tensord::daemon {

// Makes real what a record says: it has segments made and freed, closes what ends and links have left behind, and takes
// descriptors that have ended out of the store. A record must be in the journal first. For the loop's thread.
class Provisioner {
 public:
  // A segment that is ready, or has failed, is an event of the broker's. `carry_out` follows it.
  Provisioner(EventLoop& loop, broker::Broker& broker, const Supervisor& supervisor, const std::vector<Pool>& pools,
              SegmentStore& segments, LinkStore& links, ConnectionTable& connections, StaleMappings& stale,
              Task carry_out);

  void act_on(const broker::Record& record);

 private:
  void make(const broker::SegmentAdded& added, Nanos since);
  void commit(const broker::RangeAdded& added);
  void make_postponed();
  void on_segment(const broker::SegmentAdded& added, Nanos since, std::optional<wire::Failure> failure);
  void retire(const broker::SegmentRetired& retired);

  broker::Broker& broker_;
  const Supervisor& supervisor_;
  const std::vector<Pool>& pools_;
  SegmentStore& segments_;
  LinkStore& links_;
  ConnectionTable& connections_;
  StaleMappings& stale_;
  Task carry_out_;
  // Those that the system has refused while retired memory was on its way back, and when each was asked for.
  std::vector<std::pair<broker::SegmentAdded, Nanos>> postponed_;
  Alarm next_attempt_;
};

}  // namespace tensord::daemon
