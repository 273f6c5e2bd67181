#pragma once

#include "broker/objects/names.hpp"
#include "broker/pools/placement.hpp"
#include "broker/reclaim/collector.hpp"

namespace tensord::broker {

// Makes room by removing names that were put as evictable. It chooses the least recently used that nobody holds, and
// removes them only if that is enough. Each method returns whether it has removed any.
class Evictor {
 public:
  Evictor(Context& context, const Segments& segments, Holds& holds, Names& names, Collector& collector)
      : context_(context), segments_(segments), holds_(holds), names_(names), collector_(collector) {}

  // Until the demand fits its user's quota and the pool's capacity.
  bool evict_for_pool(const Demand& demand);
  // It is the system that lacks room, by an unknown amount, so this frees as much as the demand takes.
  bool evict_for_system(const Demand& demand) { return evict(demand, demand.segment_size); }

 private:
  bool evict(const Demand& demand, std::uint64_t room_lacking);

  Context& context_;
  const Segments& segments_;
  Holds& holds_;
  Names& names_;
  Collector& collector_;
};

}  // namespace tensord::broker
