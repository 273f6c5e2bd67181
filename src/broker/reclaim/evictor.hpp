#pragma once

#include "broker/objects/limit_evictor.hpp"
#include "broker/pools/placement.hpp"
#include "broker/reclaim/collector.hpp"
#include "broker/reclaim/shortfall.hpp"

namespace tensord::broker {

// Frees memory and descriptors by removing names that were put as evictable. It chooses the least recently used that
// nobody holds, and removes them only if that is enough. Each method returns whether it has removed any.
class Evictor {
 public:
  Evictor(Context& context, const Segments& segments, LimitEvictor& names, Collector& collector)
      : context_(context), segments_(segments), names_(names), collector_(collector) {}

  // Until the demand fits its user's quota and the pool's capacity.
  bool evict_for_pool(const Demand& demand);
  // It is the system that lacks room, by an unknown amount, so this frees as much as the demand takes.
  bool evict_for_system(const Demand& demand);
  bool evict(const Lack& lack);

 private:
  [[nodiscard]] Lack lack_of(const Demand& demand, std::uint64_t room) const;
  [[nodiscard]] bool is_hopeless(const Lack& lack) const;

  Context& context_;
  const Segments& segments_;
  LimitEvictor& names_;
  Collector& collector_;
};

}  // namespace tensord::broker
