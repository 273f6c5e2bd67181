#pragma once

#include "broker/policy/access.hpp"
#include "broker/reclaim/collector.hpp"

namespace tensord::broker {

// How each pool's memory is used. It first collects what clients have released, and counts what they only cache as
// pooled, so that used, pooled and padding bytes add up to what is reserved.
class PoolReport {
 public:
  PoolReport(const Context& context, const Access& access, const LoanTracer& tracer, Holds& holds, Loans& loans,
             Collector& collector)
      : context_(context), access_(access), tracer_(tracer), holds_(holds), loans_(loans), collector_(collector) {}

  Outcome serve(Call& call, const wire::ListPools& list);

  // One for each pool, whoever asks.
  std::vector<wire::PoolRecord> records();

 private:
  [[nodiscard]] wire::PoolRecord record_of(PoolId pool) const;
  void add_cache_of(ClientId client, const std::set<BufferId>& lent, std::vector<wire::PoolRecord>& records) const;

  const Context& context_;
  const Access& access_;
  const LoanTracer& tracer_;
  Holds& holds_;
  Loans& loans_;
  Collector& collector_;
};

}  // namespace tensord::broker
