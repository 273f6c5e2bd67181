#pragma once

#include "broker/channels/leftovers.hpp"
#include "broker/reclaim/evictor.hpp"
#include "broker/reclaim/reclaimer.hpp"

namespace tensord::broker {

// Why an allocation cannot go on.
struct Shortage {
  std::string reason;
  // Whether it can end without any event in the pool, so that the allocation must try again by itself.
  bool outside_pool = false;
};

// What can stand in an allocation's way, with one method for each limit. A method that finds its limit reached takes
// from others in this order, and no more than it needs: clients' caches, the old messages of senders that have left,
// and evictable names.
class RoomMaker {
 public:
  struct NoObstacle {};
  // Names were evicted, so every limit must be looked at again.
  struct StartOver {};
  // A Spot is pooled memory that has come free meanwhile, which makes new memory unnecessary. A Wait is for work that
  // is under way, and does not count against the call's timeout.
  using Result = std::variant<NoObstacle, Spot, StartOver, Shortage, Wait>;
  static bool is_clear(const Result& result) { return std::holds_alternative<NoObstacle>(result); }

  RoomMaker(const Context& context, const Limits& limits, Segments& segments, const Placement& placement,
            Leftovers& leftovers, Collector& collector, Reclaimer& reclaimer, Evictor& evictor)
      : context_(context),
        limits_(limits),
        segments_(segments),
        placement_(placement),
        leftovers_(leftovers),
        collector_(collector),
        reclaimer_(reclaimer),
        evictor_(evictor) {}

  Result in_quota(Call& call, const Demand& demand);
  // For a large buffer that takes a segment.
  Result in_descriptors_of_user(Call& call, const Demand& demand);

  // These apply to new memory. `refusal` is the system's answer to the call's previous attempt, if it was out of
  // memory.
  Result in_system(Call& call, const Demand& demand, const std::optional<wire::Failure>& refusal,
                   std::uint64_t descriptors);
  Result in_capacity(Call& call, const Demand& demand);

 private:
  const Context& context_;
  const Limits& limits_;
  Segments& segments_;
  const Placement& placement_;
  Leftovers& leftovers_;
  Collector& collector_;
  Reclaimer& reclaimer_;
  Evictor& evictor_;
};

}  // namespace tensord::broker
