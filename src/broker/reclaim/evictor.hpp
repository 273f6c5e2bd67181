#pragma once

#include "broker/disk/spiller.hpp"
#include "broker/reclaim/collector.hpp"
#include "broker/reclaim/eviction.hpp"

namespace tensord::broker {

// Frees memory and descriptors by taking the names that allow it out of memory: to the pool's disk if it has one, and
// otherwise for good.
class Evictor {
 public:
  // Whether it has freed enough, or what the call must wait for before it asks again.
  using Result = std::variant<bool, Wait>;

  Evictor(Context& context, const Segments& segments, LimitEvictor& names, Spiller& spiller, Collector& collector)
      : context_(context), segments_(segments), names_(names), spiller_(spiller), collector_(collector) {}

  // Until the demand fits its user's quota and the pool's capacity.
  Result evict_for_pool(Call& call, const Demand& demand);
  // It is the system that lacks room, by an unknown amount, so this frees as much as the demand takes.
  Result evict_for_system(Call& call, const Demand& demand);
  Result evict(Call& call, const Lack& lack);
  // For what cannot wait, and so cannot write to a disk.
  bool evict_at_once(const Lack& lack);

 private:
  [[nodiscard]] Lack lack_of(const Demand& demand, std::uint64_t room) const;
  [[nodiscard]] bool is_hopeless(const Lack& lack) const;
  [[nodiscard]] Result nothing_to_evict(PoolId pool) const;

  Context& context_;
  const Segments& segments_;
  LimitEvictor& names_;
  Spiller& spiller_;
  Collector& collector_;
};

}  // namespace tensord::broker
