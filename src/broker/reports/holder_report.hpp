#pragma once

#include <functional>

#include "broker/links/loan_tracer.hpp"
#include "broker/policy/access.hpp"

namespace tensord::broker {

// Who holds how much memory: as a list of clients or of one process's holds, or as a sentence for the error of a full
// pool. An asker sees only the holders and the names that its rights allow. It changes nothing.
class HolderReport {
 public:
  HolderReport(const Context& context, const Access& access, const LoanTracer& tracer)
      : context_(context), access_(access), tracer_(tracer) {}

  [[nodiscard]] Outcome serve(Call& call, const wire::ListClients& list) const;
  [[nodiscard]] Outcome serve(Call& call, const wire::ListHolds& list) const;

  // For one of the pool's writers, a sentence on its largest holders, or nothing if it has none.
  [[nodiscard]] std::string who_fills(PoolId pool, const Peer& asker) const;

 private:
  [[nodiscard]] wire::ClientRecord describe(ClientId id,
                                            const std::function<bool(BufferId, const Buffer&)>& counts) const;

  const Context& context_;
  const Access& access_;
  const LoanTracer& tracer_;
};

}  // namespace tensord::broker
