#pragma once

#include "broker/disk/disks.hpp"
#include "broker/metrics_snapshot.hpp"
#include "broker/policy/limits.hpp"
#include "broker/reports/channel_report.hpp"
#include "broker/reports/pool_report.hpp"

namespace tensord::broker {

// The daemon as a whole: a few totals for a status, and all that the asker may see for metrics.
class StatusReport {
 public:
  StatusReport(const Context& context, const Access& access, const Limits& limits, const Disks& disks,
               PoolReport& pools, const ChannelReport& channels)
      : context_(context), access_(access), limits_(limits), disks_(disks), pools_(pools), channels_(channels) {}

  // The server adds what it knows of its own process.
  [[nodiscard]] Outcome serve(Call& call, const wire::GetStatus& status) const;

  MetricsSnapshot metrics(const Peer& asker);

 private:
  const Context& context_;
  const Access& access_;
  const Limits& limits_;
  const Disks& disks_;
  PoolReport& pools_;
  const ChannelReport& channels_;
};

}  // namespace tensord::broker
