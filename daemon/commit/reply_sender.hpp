#pragma once

#include "broker/broker.hpp"
#include "daemon/connections/connection_table.hpp"
#include "daemon/memory/link_store.hpp"
#include "daemon/memory/pool.hpp"
#include "daemon/memory/segment_store.hpp"

namespace tensord::daemon {

// Turns the broker's answers into replies on their clients' connections. It adds what the broker cannot know, above all
// the descriptors of the segments, control tables and links that an answer names. An answer to a client without a
// connection is dropped, since that client will ask again. For the loop's thread.
class ReplySender {
 public:
  // `started` is when the daemon began, for its uptime.
  ReplySender(broker::Broker& broker, const std::vector<Pool>& pools, SegmentStore& segments, LinkStore& links,
              ConnectionTable& connections, Nanos started);

  void deliver(broker::Answer&& answer);

 private:
  [[nodiscard]] bool must_follow_punching(const broker::Answer& answer) const;
  void send(broker::Answer&& answer);
  // Unless `again`, it leaves out what the connection has been sent before.
  void attach(Connection& connection, const wire::Grant& grant, bool again, wire::Reply& reply,
              std::vector<Fd>& descriptors);
  void attach_link(wire::Reply& reply, std::vector<Fd>& descriptors);

  broker::Broker& broker_;
  const std::vector<Pool>& pools_;
  SegmentStore& segments_;
  LinkStore& links_;
  ConnectionTable& connections_;
  Nanos started_;
};

}  // namespace tensord::daemon
