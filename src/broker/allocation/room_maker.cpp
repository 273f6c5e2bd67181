#include "broker/allocation/room_maker.hpp"

#include "base/fail.hpp"

namespace tensord::broker {

std::optional<Shortage> RoomMaker::in_quota(Call& call, const Demand& demand) {
  const auto fits = [&] { return demand.size <= limits_.quota_left(demand.pool, demand.uid); };
  if (fits()) return std::nullopt;
  reclaimer_.take_back_cached(call, demand.pool, Sweep::user);
  while (!fits() && leftovers_.make_room_in(demand.pool)) collector_.free_unheld_buffers();
  if (fits() || evictor_.evict_for_pool(demand)) return std::nullopt;
  return Shortage{
      cat("user ", demand.uid, " has reached its quota of ", format_bytes(*context_.config(demand.pool).quota))};
}

std::optional<Shortage> RoomMaker::in_descriptors_of_user(Call& call, const Demand& demand) {
  // A slab's descriptor is charged to nobody.
  if (demand.small) return std::nullopt;
  const std::uint64_t limit = *limits_.limits_of(context_.peer_of(call.client)).descriptors;
  if (limits_.descriptors_of(demand.uid) < limit) return std::nullopt;
  reclaimer_.take_back_cached(call, demand.pool, Sweep::user);
  const std::uint64_t lacking = excess(limits_.descriptors_of(demand.uid) + 1, limit);
  if (lacking == 0 || evictor_.evict({.uid = demand.uid, .own_segments = lacking})) return std::nullopt;
  return Shortage{cat("user ", demand.uid, " has reached its limit of ", limit,
                      " descriptors (limits.descriptors in the daemon's config)"),
                  true};
}

// The system's memory and the daemon's descriptors are shared by all pools, so all of them give back what they can.
RoomMaker::Result RoomMaker::in_system(Call& call, const Demand& demand, const std::optional<wire::Failure>& refusal) {
  if (!refusal && limits_.descriptors_allow(1)) return NoObstacle{};
  const std::size_t segments_before = context_.state().segments.size();
  reclaimer_.take_back_cached(call, demand.pool, Sweep::all_pools);
  // New holds are watched only in the pool where it waits, so each attempt must look at the others again.
  call.swept = Sweep::pool;
  if (const auto spot = placement_.find_spot(demand)) return *spot;
  for (PoolId pool = 0; pool < context_.pool_count(); ++pool) segments_.retire_empty(pool);

  const bool still_refused = refusal && context_.state().segments.size() == segments_before;
  if (!still_refused && limits_.descriptors_allow(1)) return NoObstacle{};
  const Lack descriptors{.uid = demand.uid,
                         .pool = demand.pool,
                         .segments = excess(limits_.descriptors_in_use() + 1, context_.settings().descriptors),
                         .gap = demand.small ? demand.size : 0};
  if (still_refused ? evictor_.evict_for_system(demand) : evictor_.evict(descriptors)) return StartOver{};
  return Shortage{
      still_refused ? refusal->message : "the daemon is out of descriptors (raise its ulimit -n or LimitNOFILE)", true};
}

RoomMaker::Result RoomMaker::in_capacity(Call& call, const Demand& demand) {
  const auto fits = [&] { return segments_.can_make_room(demand.pool, demand.segment_size); };
  if (fits()) return NoObstacle{};
  reclaimer_.take_back_cached(call, demand.pool, Sweep::pool);
  while (!placement_.find_spot(demand) && !fits() && leftovers_.make_room_in(demand.pool)) {
    collector_.free_unheld_buffers();
  }
  if (const auto spot = placement_.find_spot(demand)) return *spot;
  if (fits()) return NoObstacle{};
  if (evictor_.evict_for_pool(demand)) return StartOver{};
  return Shortage{cat("it is full at its capacity of ", format_bytes(context_.config(demand.pool).capacity))};
}

}  // namespace tensord::broker
