#include "broker/allocation/allocator.hpp"

#include <algorithm>

#include "base/fail.hpp"
#include "base/text.hpp"
#include "shared/control.hpp"
#include "wire/limits.hpp"

namespace tensord::broker {
namespace {

Wait wait_for_segment(Call& call, SegmentId segment) {
  // Meanwhile new holds are not watched for it.
  call.swept = Sweep::none;
  return {{Topic::Kind::segment, segment}};
}

}  // namespace

Outcome Allocator::serve(Call& call, const wire::Allocate& allocate) {
  access_.require(call, Right::write, allocate.pool);
  limit_evictor_.make_room(call, {.holds = 1, .stored_bytes = sizeof(Buffer)});
  const PoolConfig& config = context_.config(allocate.pool);
  if (config.starting) return Wait{{Topic::Kind::pools}};
  if (!config.fault.empty())
    fail(Code::unsupported, "pool ", quote(config.name), " takes no allocations: ", config.fault);
  // It counts for this attempt only, even if that ends in a wait for something else.
  const auto refusal = std::exchange(call.system_refusal, std::nullopt);
  const Demand demand = placement_.demand_for(allocate.pool, allocate.length, context_.peer_of(call.client).uid);
  require_that_it_can_ever_fit(demand);

  if (const auto shortage = room_maker_.in_quota(call, demand)) {
    return wait_for_room(call, allocate.timeout, demand, *shortage);
  }
  if (const auto shortage = room_maker_.in_descriptors_of_user(call, demand)) {
    return wait_for_room(call, allocate.timeout, demand, *shortage);
  }
  if (const auto spot = placement_.find_spot(demand)) return grant(call, allocate, *spot);
  return grow_pool(call, allocate, demand, refusal);
}

void Allocator::require_that_it_can_ever_fit(const Demand& demand) const {
  const PoolConfig& config = context_.config(demand.pool);
  if (demand.segment_size > config.capacity || demand.size > config.quota.value_or(demand.size)) {
    const bool quota = demand.segment_size <= config.capacity;
    const std::string limit = format_bytes(quota ? *config.quota : config.capacity);
    const std::string length = format_bytes(demand.length);
    fail(Code::out_of_memory, length == limit ? cat(demand.length, " bytes") : length, " can never fit in pool ",
         quote(config.name), ", whose ", quota ? "quota" : "capacity", " is ", limit,
         "; raise that in the daemon's config");
  }
  if (context_.usage(demand.pool).cells.taken() == shared::kMaxCells) {
    fail(Code::out_of_memory, "a pool has at most ", shared::kMaxCells, " buffers; put small tensors into bundles");
  }
}

// Asks for a new segment. The call is served again once that is committed, and then finds it as pooled memory.
Outcome Allocator::grow_pool(Call& call, const wire::Allocate& allocate, const Demand& demand,
                             const std::optional<wire::Failure>& refusal) {
  if (refusal && refusal->code != static_cast<std::uint32_t>(Code::out_of_memory)) return *refusal;
  if (const SegmentId slab = segments_.slab_on_its_way(demand.pool); demand.small && slab != 0) {
    return wait_for_segment(call, slab);
  }

  RoomMaker::Result room = room_maker_.in_system(call, demand, refusal);
  if (std::holds_alternative<RoomMaker::NoObstacle>(room)) room = room_maker_.in_capacity(call, demand);
  if (const auto* spot = std::get_if<Spot>(&room)) return grant(call, allocate, *spot);
  if (std::holds_alternative<RoomMaker::StartOver>(room)) return serve(call, allocate);
  if (const auto* shortage = std::get_if<Shortage>(&room))
    return wait_for_room(call, allocate.timeout, demand, *shortage);

  segments_.make_room(demand.pool, demand.segment_size);
  call.missed = true;
  return wait_for_segment(call, segments_.add(demand.pool, placement_.size_of_new_segment(demand), demand.small));
}

wire::Result Allocator::grant(const Call& call, const wire::Allocate& allocate, Spot spot) {
  Counters::Pool& counters = context_.counters().pools[allocate.pool];
  ++(call.missed ? counters.misses : counters.hits);
  segments_.start_aging();
  const wire::Grant first = buffer_maker_.make(call.client, allocate.length, spot);
  if (allocate.spares == 0) return first;

  // A spare counts as a hit when the client uses it.
  wire::Grants all{{first}};
  while (all.grants.size() <= std::min(allocate.spares, wire::kMaxSpares)) {
    const std::optional<Place> place = place_for_spare(call.client, first);
    if (!place) break;
    all.grants.push_back(buffer_maker_.make(call.client, allocate.length, {*place, spot.size}));
    context_.ledger(call.client).make_spare(all.grants.back().hold);
  }
  return all;
}

// A spare goes straight into the client's cache. It must need no further mapping, and take nothing that anyone waits
// for.
std::optional<Place> Allocator::place_for_spare(ClientId client, const wire::Grant& first) const {
  const Client& holder = context_.client(client);
  const PoolUsage& usage = context_.usage(first.pool);
  if (context_.waits().any({Topic::Kind::room, first.pool})) return std::nullopt;
  const std::optional<Place> gap = usage.gaps.find(first.size);
  if (!gap || gap->segment != first.segment || first.size > limits_.quota_left(first.pool, holder.peer.uid) ||
      usage.cells.taken() == shared::kMaxCells || holder.slots.taken() == shared::kSlots ||
      context_.state().usage_of(holder.peer.uid).holds >= context_.settings().limits.holds) {
    return std::nullopt;
  }
  return gap;
}

// Throws once the call's time is up.
Wait Allocator::wait_for_room(const Call& call, Nanos timeout, const Demand& demand, const Shortage& shortage) const {
  if (!context_.expired(call, timeout)) {
    const Nanos deadline = later_by(call.since, timeout);
    // No event tells when the last client lets go of an evictable name, either.
    const bool retries = shortage.outside_pool || context_.usage(demand.pool).evictable_refs > 0;
    return {{Topic::Kind::room, demand.pool},
            retries ? std::min(deadline, context_.now() + kRoomRetryInterval) : deadline,
            demand.size};
  }
  fail(Code::out_of_memory, "pool ", quote(context_.config(demand.pool).name), " has no room for ",
       format_bytes(demand.length), ": ", shortage.reason, ". ",
       holders_.who_fills(demand.pool, context_.peer_of(call.client)),
       "Release or remove something, raise the limit, or give a", timeout == 0 ? "" : " longer",
       " timeout to wait for room");
}

}  // namespace tensord::broker
