#pragma once

#include <array>
#include <vector>

#include "daemon/connections/connection_table.hpp"

namespace tensord::daemon {

// Retired segments that clients still map, in pools whose memory stays until they unmap it: a GPU's, or the host's
// where the kernel punches no holes. It wakes those clients, and knows how much they keep. A client counts as having
// unmapped a segment once a reply has told it to. For the loop's thread.
class StaleMappings {
 public:
  StaleMappings(const broker::Broker& broker, const ConnectionTable& connections)
      : broker_(broker), connections_(connections) {}

  // Call it after the connections have been told of the retirement.
  void add(broker::SegmentId segment, broker::PoolId pool, std::uint64_t size, std::vector<broker::ClientId> mappers);
  // After a restart, since nobody then knows what they map.
  void wake_all() const;

  [[nodiscard]] std::uint64_t bytes_in(broker::PoolId pool);
  // Whether a segment that was asked for then, and refused, is worth another attempt, since memory may be on its way
  // back.
  [[nodiscard]] bool memory_is_due(broker::PoolId pool, Nanos since) const;
  // A clause for the error of an allocation that the system has refused, or nothing.
  [[nodiscard]] std::string who_maps(broker::PoolId pool);

 private:
  struct Retired {
    broker::SegmentId segment = 0;
    broker::PoolId pool = 0;
    std::uint64_t size = 0;
    std::vector<broker::ClientId> mappers;
  };

  void wake(broker::ClientId client) const;
  void forget_unmapped();

  const broker::Broker& broker_;
  const ConnectionTable& connections_;
  std::vector<Retired> retired_;
  std::size_t left_when_counted_ = 0;
  std::array<Nanos, shared::kMaxPools> last_retirement_{};
};

}  // namespace tensord::daemon
