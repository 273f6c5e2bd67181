#pragma once

#include "broker/broker.hpp"
#include "daemon/connections/connection.hpp"
#include "daemon/memory/pool.hpp"
#include "daemon/memory/segment_store.hpp"
#include "daemon/supervisor/supervisor.hpp"

namespace tensord::daemon {

// Serves Import, the one request that brings its own memory. It checks that the descriptor is the DMA-BUF that the
// request describes, and keeps it as a segment if the broker accepts it. For the loop's thread.
class Importer {
 public:
  Importer(broker::Broker& broker, const Supervisor& supervisor, const std::vector<Pool>& pools, SegmentStore& segments)
      : broker_(broker), supervisor_(supervisor), pools_(pools), segments_(segments) {}

  // It is an event of the broker's, which the caller carries out.
  void import(Connection& connection, wire::Request request, std::vector<Fd>& descriptors);

 private:
  broker::Broker& broker_;
  const Supervisor& supervisor_;
  const std::vector<Pool>& pools_;
  SegmentStore& segments_;
};

}  // namespace tensord::daemon
