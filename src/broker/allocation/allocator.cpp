#include "broker/allocation/allocator.hpp"

#include <algorithm>

#include "base/fail.hpp"
#include "base/text.hpp"
#include "shared/control.hpp"
#include "wire/limits.hpp"

namespace tensord::broker {
namespace {

// A segment or a range.
Wait wait_for(std::uint64_t id) { return {{Topic::Kind::segment, id}}; }

}  // namespace

Outcome Allocator::serve(Call& call, const wire::Allocate& allocate) {
  access_.require(call, Right::write, allocate.pool);
  // Nothing is evicted for the limits until the buffer is sure.
  const Addition addition{.holds = 1, .stored_bytes = sizeof(Buffer)};
  const bool must_evict = !limit_evictor_.choose(call, addition).empty();
  const std::variant<Spot, Wait> room = find_room(call, allocate.pool, allocate.length, allocate.timeout);
  if (const auto* wait = std::get_if<Wait>(&room)) return *wait;
  if (must_evict) limit_evictor_.make_room(call, addition);
  return grant(call, allocate, std::get<Spot>(room));
}

std::variant<Spot, Wait> Allocator::find_room(Call& call, PoolId pool, std::uint64_t length, Nanos timeout) {
  const PoolConfig& config = context_.config(pool);
  if (config.starting) return Wait{{Topic::Kind::pools}};
  if (!config.fault.empty())
    fail(Code::unsupported, "pool ", quote(config.name), " takes no allocations: ", config.fault);
  const Demand demand = placement_.demand_for(pool, length, call);
  require_that_it_can_ever_fit(demand);

  RoomMaker::Result room = RoomMaker::StartOver{};
  while (std::holds_alternative<RoomMaker::StartOver>(room)) room = attempt(call, demand);
  if (const auto* shortage = std::get_if<Shortage>(&room)) return wait_for_room(call, timeout, demand, *shortage);
  if (const auto* spot = std::get_if<Spot>(&room)) {
    call.eviction.reset();
    return *spot;
  }
  // Meanwhile new holds are not watched for it.
  call.swept = Sweep::none;
  return std::get<Wait>(room);
}

RoomMaker::Result Allocator::attempt(Call& call, const Demand& demand) {
  // It counts for this attempt only, even if that ends in a wait for something else.
  const auto refusal = std::exchange(call.system_refusal, std::nullopt);
  RoomMaker::Result room = room_maker_.in_quota(call, demand);
  if (RoomMaker::is_clear(room) && !demand.sparse) room = room_maker_.in_descriptors_of_user(call, demand);
  if (!RoomMaker::is_clear(room)) return room;
  if (const auto spot = placement_.find_spot(demand)) return *spot;

  if (refusal && refusal->code != static_cast<std::uint32_t>(Code::out_of_memory))
    fail(static_cast<Code>(refusal->code), refusal->message);
  // A large buffer waits only for a sparse segment, which takes no time to make.
  const std::uint64_t coming = segments_.shared_on_its_way(demand.pool);
  const auto segment = context_.state().segments.find(coming);
  const bool is_sparse_segment = segment != context_.state().segments.end() && segment->second.sparse;
  if (coming != 0 && (demand.small || (demand.sparse && is_sparse_segment))) return wait_for(coming);
  return demand.sparse ? add_range(call, demand, refusal) : add_segment(call, demand, refusal);
}

// The call is served again once the segment is committed, and then finds it as pooled memory.
RoomMaker::Result Allocator::add_segment(Call& call, const Demand& demand, const Refusal& refusal) {
  RoomMaker::Result room = room_maker_.in_system(call, demand, refusal, 1);
  if (RoomMaker::is_clear(room)) room = room_maker_.in_capacity(call, demand);
  if (!RoomMaker::is_clear(room)) return room;
  if (!segments_.make_room(demand.pool, demand.segment_size)) return context_.next_turn();
  call.missed = true;
  return wait_for(segments_.add(demand.pool, placement_.size_of_new_segment(demand), demand.small));
}

RoomMaker::Result Allocator::add_range(Call& call, const Demand& demand, const Refusal& refusal) {
  RoomMaker::Result room = room_maker_.in_system(call, demand, refusal, 0);
  if (RoomMaker::is_clear(room) && !placement_.find_range(demand)) {
    room = room_maker_.in_capacity(call, demand);
    if (RoomMaker::is_clear(room) && !segments_.make_room(demand.pool, demand.segment_size))
      room = context_.next_turn();
  }
  if (!RoomMaker::is_clear(room)) return room;
  call.missed = true;
  if (const std::optional<Range> range = placement_.find_range(demand))
    return wait_for(segments_.add_range(*range, demand.small));

  room = room_maker_.in_descriptors_of_user(call, demand);
  if (RoomMaker::is_clear(room)) room = room_maker_.in_system(call, demand, std::nullopt, 1);
  if (!RoomMaker::is_clear(room)) return room;
  const std::optional<Uid> maker = demand.small ? std::nullopt : std::optional(demand.uid);
  return wait_for(segments_.add_sparse(demand.pool, placement_.size_of_sparse_segment(demand), maker));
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

wire::Result Allocator::grant(const Call& call, const wire::Allocate& allocate, Spot spot) {
  Counters::Pool& counters = context_.counters().pools[allocate.pool];
  ++(call.missed ? counters.misses : counters.hits);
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
  const Segment& segment = context_.segment(first.segment);
  const std::optional<Place> gap = (segment.sparse ? usage.sparse.gaps_of(segment) : usage.gaps)
                                       .find(first.size, first.size > kMiB ? page_size() : 1);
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
       call.client != 0 ? holders_.who_fills(demand.pool, context_.peer_of(call.client)) : "",
       "Release or remove something, raise the limit, or give a", timeout == 0 ? "" : " longer",
       " timeout to wait for room");
}

}  // namespace tensord::broker
