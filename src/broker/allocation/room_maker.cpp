#include "broker/allocation/room_maker.hpp"

#include "base/fail.hpp"

namespace tensord::broker {
namespace {

// Nothing if evicting could not help.
std::optional<RoomMaker::Result> after(const Evictor::Result& eviction) {
  if (const auto* wait = std::get_if<Wait>(&eviction)) return *wait;
  return std::get<bool>(eviction) ? std::optional<RoomMaker::Result>(RoomMaker::StartOver{}) : std::nullopt;
}

}  // namespace

RoomMaker::Result RoomMaker::in_quota(Call& call, const Demand& demand) {
  const auto fits = [&] { return demand.size <= limits_.quota_left(demand.pool, demand.uid); };
  if (fits()) return NoObstacle{};
  reclaimer_.take_back_cached(call, demand.pool, Sweep::user);
  while (!fits() && leftovers_.make_room_in(demand.pool)) collector_.free_unheld_buffers();
  if (fits()) return NoObstacle{};
  if (auto result = after(evictor_.evict_for_pool(call, demand))) return *result;
  return Shortage{
      cat("user ", demand.uid, " has reached its quota of ", format_bytes(*context_.config(demand.pool).quota))};
}

RoomMaker::Result RoomMaker::in_descriptors_of_user(Call& call, const Demand& demand) {
  // The descriptor of a segment that is made for small buffers is charged to nobody.
  if (demand.small) return NoObstacle{};
  const std::uint64_t limit = *limits_.limits_of({.uid = demand.uid}).descriptors;
  if (limits_.descriptors_of(demand.uid) < limit) return NoObstacle{};
  reclaimer_.take_back_cached(call, demand.pool, Sweep::user);
  if (const auto spot = demand.sparse ? placement_.find_spot(demand) : std::nullopt) return *spot;
  segments_.retire_empty_of(demand.uid);
  const std::uint64_t lacking = excess(limits_.descriptors_of(demand.uid) + 1, limit);
  if (lacking == 0) return NoObstacle{};
  const Lack lack{.uid = demand.uid,
                  .pool = demand.pool,
                  .own_segments = lacking,
                  .gap = demand.sparse && demand.fills_gaps ? std::optional(demand) : std::nullopt};
  if (auto result = after(evictor_.evict(call, lack))) return *result;
  return Shortage{cat("user ", demand.uid, " has reached its limit of ", limit,
                      " descriptors (limits.descriptors in the daemon's config)"),
                  true};
}

// The system's memory and the daemon's descriptors are shared by all pools, so all of them give back what they can.
RoomMaker::Result RoomMaker::in_system(Call& call, const Demand& demand, const std::optional<wire::Failure>& refusal,
                                       std::uint64_t descriptors) {
  const auto has_descriptors = [&] { return descriptors == 0 || limits_.descriptors_allow(descriptors); };
  if (!refusal && has_descriptors()) return NoObstacle{};
  const auto taken = [&] {
    std::uint64_t bytes = context_.state().segments.size();
    for (const PoolUsage& usage : context_.state().pools) bytes += usage.reserved;
    return bytes;
  };
  const std::uint64_t taken_before = taken();
  reclaimer_.take_back_cached(call, demand.pool, Sweep::all_pools);
  // New holds are watched only in the pool where it waits, so each attempt must look at the others again.
  call.swept = Sweep::pool;
  if (const auto spot = placement_.find_spot(demand)) return *spot;
  for (PoolId pool = 0; pool < context_.pool_count(); ++pool) segments_.retire_unused(pool);

  const bool still_refused = refusal && taken() == taken_before;
  if (!still_refused && has_descriptors()) return NoObstacle{};
  const Lack lack{.uid = demand.uid,
                  .pool = demand.pool,
                  .segments = excess(limits_.descriptors_in_use() + 1, context_.settings().descriptors),
                  .gap = demand.fills_gaps ? std::optional(demand) : std::nullopt};
  if (auto result = after(still_refused ? evictor_.evict_for_system(call, demand) : evictor_.evict(call, lack)))
    return *result;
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
  if (auto result = after(evictor_.evict_for_pool(call, demand))) return *result;
  return Shortage{cat("it is full at its capacity of ", format_bytes(context_.config(demand.pool).capacity))};
}

}  // namespace tensord::broker
