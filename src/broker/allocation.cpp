#include <algorithm>

#include "base/fail.hpp"
#include "base/text.hpp"
#include "broker/broker.hpp"
#include "shared/control.hpp"
#include "wire/limits.hpp"

namespace tensord::broker {
namespace {

constexpr std::uint64_t kLargestSmallBuffer = kMiB;
constexpr std::uint64_t kSmallestSlab = 2 * kMiB;
constexpr std::uint64_t kLargestSlab = 64 * kMiB;
// No event tells of memory or descriptors that come free outside the pool, so an allocation short of them tries again.
constexpr Nanos kRetryInterval = 250 * kMillisecond;

Wait wait_for_segment(Call& call, SegmentId segment) {
  // Meanwhile new holds are not watched for it.
  call.swept = Sweep::none;
  return {{Topic::Kind::segment, segment}};
}

}  // namespace

// Each step takes more from others than the one before: pooled memory, new memory, clients' caches, evictable names,
// and then waiting.
Broker::Outcome Broker::serve(Call& call, const wire::Allocate& allocate) {
  const PoolId pool = allocate.pool;
  require(call, Right::write, pool);
  charge(call, {.holds = 1, .stored_bytes = sizeof(Buffer)});
  const PoolConfig& config = settings_.pools[pool];
  const PoolUsage& usage = state_.pools[pool];
  const Uid uid = peer_of(call.client).uid;
  // It counts for this attempt only, even if that ends in a wait for something else.
  const auto refusal = std::exchange(call.system_refusal, std::nullopt);

  const std::uint64_t size = least_size(pool, std::min(allocate.length, kMaxBytes + 1));
  const std::uint64_t segment_size = round_up(size, config.traits.granule);
  if (segment_size > config.capacity || size > config.quota.value_or(size)) {
    const bool quota = segment_size <= config.capacity;
    const std::string limit = format_bytes(quota ? *config.quota : config.capacity);
    const std::string length = format_bytes(allocate.length);
    fail(Code::out_of_memory, length == limit ? cat(allocate.length, " bytes") : length, " can never fit in pool ",
         quote(config.name), ", whose ", quota ? "quota" : "capacity", " is ", limit,
         "; raise that in the daemon's config");
  }
  if (usage.cells.taken() == shared::kMaxCells) {
    fail(Code::out_of_memory, "a pool has at most ", shared::kMaxCells, " buffers; put small tensors into bundles");
  }

  if (size > quota_left(pool, uid)) take_back_cached(call, pool, Sweep::user);
  while (size > quota_left(pool, uid) && leftovers_.make_room_in(pool)) free_unheld_buffers();
  if (size > quota_left(pool, uid) && !evict_for(call, allocate, false)) {
    return wait_for_room(call, allocate, cat("user ", uid, " has reached its quota of ", format_bytes(*config.quota)),
                         false);
  }
  if (const std::uint64_t limit = *limits_of(peer_of(call.client)).descriptors; !is_small(pool, allocate.length)) {
    if (descriptors_of(uid) >= limit) take_back_cached(call, pool, Sweep::user);
    if (descriptors_of(uid) >= limit) {
      return wait_for_room(call, allocate,
                           cat("user ", uid, " has reached its limit of ", limit,
                               " descriptors (limits.descriptors in the daemon's config)"),
                           true);
    }
  }
  if (const auto spot = find_spot(pool, allocate.length, uid)) return grant_spot(call, allocate, *spot);

  if (refusal && refusal->code != static_cast<std::uint32_t>(Code::out_of_memory)) return *refusal;
  if (is_small(pool, allocate.length) && slab_on_its_way_[pool] != 0) {
    return wait_for_segment(call, slab_on_its_way_[pool]);
  }

  if (refusal || !descriptors_allow(1)) {
    const std::size_t segments = state_.segments.size();
    take_back_cached(call, pool, Sweep::all_pools);
    // New holds are watched only in the pool where it waits, so each attempt must look at the others again.
    call.swept = Sweep::pool;
    if (const auto spot = find_spot(pool, allocate.length, uid)) return grant_spot(call, allocate, *spot);
    for (PoolId any = 0; any < settings_.pools.size(); ++any) retire_empty_segments(any);
    const bool still_refused = refusal && state_.segments.size() == segments;
    if ((still_refused || !descriptors_allow(1)) && evict_for(call, allocate, true)) return serve(call, allocate);
    if (still_refused) return wait_for_room(call, allocate, refusal->message, true);
    if (!descriptors_allow(1)) {
      return wait_for_room(call, allocate, "the daemon is out of descriptors (raise its ulimit -n or LimitNOFILE)",
                           true);
    }
  }

  if (!can_make_room(pool, segment_size)) {
    take_back_cached(call, pool, Sweep::pool);
    while (!find_spot(pool, allocate.length, uid) && !can_make_room(pool, segment_size) &&
           leftovers_.make_room_in(pool)) {
      free_unheld_buffers();
    }
    if (const auto spot = find_spot(pool, allocate.length, uid)) return grant_spot(call, allocate, *spot);
    if (!can_make_room(pool, segment_size)) {
      if (evict_for(call, allocate, false)) return serve(call, allocate);
      return wait_for_room(call, allocate, cat("it is full at its capacity of ", format_bytes(config.capacity)), false);
    }
  }
  while (room(pool) < segment_size) retire(usage.empty_segments.rbegin()->second);
  return add_segment(call, allocate);
}

void Broker::segment_committed(SegmentId segment, Nanos now) {
  begin_event(now);
  commit(SegmentCommitted{segment});
  std::replace(slab_on_its_way_.begin(), slab_on_its_way_.end(), segment, SegmentId{0});
  emptied_since_aging_.insert(segment);
  start_aging();
  // The call that asked for it goes first. If that has gone meanwhile, the segment is there for the others.
  const PoolId pool = state_.segments.at(segment).pool;
  waits_.wake({Topic::Kind::segment, segment});
  finish_event();
  waits_.wake({Topic::Kind::room, pool});
  finish_event();
}

void Broker::segment_failed(SegmentId segment, const wire::Failure& failure, Nanos now) {
  begin_event(now);
  std::replace(slab_on_its_way_.begin(), slab_on_its_way_.end(), segment, SegmentId{0});
  const PoolId pool = state_.segments.at(segment).pool;
  // The room that it had reserved may be all that another call lacks. That call learns so only after an interval: woken
  // now, two calls that the system refuses would wake each other without end.
  waits_.hasten({Topic::Kind::room, pool}, now + kRetryInterval);
  commit(SegmentRetired{segment, pool});
  waits_.wake_refused({Topic::Kind::segment, segment}, failure);
  finish_event();
}

bool Broker::is_small(PoolId pool, std::uint64_t length) const {
  const memory::Traits& traits = settings_.pools[pool].traits;
  // A slab's gaps are given out again, which foreign memory never is.
  return traits.divisible && !traits.foreign && length <= kLargestSmallBuffer;
}

std::uint64_t Broker::least_size(PoolId pool, std::uint64_t length) const {
  return round_up(std::max<std::uint64_t>(length, 1),
                  is_small(pool, length) ? kAlignment : settings_.pools[pool].traits.granule);
}

// Slabs grow with the pool's use, so that many small buffers take few descriptors.
std::uint64_t Broker::slab_size(PoolId pool) const {
  const PoolUsage& usage = state_.pools[pool];
  const std::uint64_t wanted = std::min(
      {usage.reserved / 4, usage.cells.taken() * (kLargestSmallBuffer / 16), settings_.pools[pool].capacity / 32});
  const std::uint64_t size = std::clamp(round_down(wanted, kSmallestSlab), kSmallestSlab, kLargestSlab);
  return round_up(size, settings_.pools[pool].traits.granule);
}

std::uint64_t Broker::quota_left(PoolId pool, Uid uid) const {
  const std::uint64_t quota = settings_.pools[pool].quota.value_or(UINT64_MAX);
  return quota - std::min(quota, balance_of(state_.pools[pool].charged, uid));
}

std::uint64_t Broker::room(PoolId pool) const {
  // The capacity may have been lowered.
  const PoolConfig& config = settings_.pools[pool];
  return round_down(config.capacity - std::min(config.capacity, state_.pools[pool].reserved), config.traits.granule);
}

// What retiring all empty segments would leave reserved.
std::uint64_t Broker::reserved_for_buffers(PoolId pool) const {
  std::uint64_t bytes = state_.pools[pool].reserved;
  for (const auto& [size, segment] : state_.pools[pool].empty_segments) bytes -= size;
  return bytes;
}

// Whether retiring empty segments would leave this much.
bool Broker::can_make_room(PoolId pool, std::uint64_t size) const {
  return room(pool) >= size || reserved_for_buffers(pool) + size <= settings_.pools[pool].capacity;
}

std::optional<Broker::Spot> Broker::find_spot(PoolId pool, std::uint64_t length, Uid uid) const {
  const PoolUsage& usage = state_.pools[pool];
  const std::uint64_t size = least_size(pool, length);
  const bool small = is_small(pool, length);
  if (small) {
    if (const auto gap = usage.gaps.find(size)) return Spot{*gap, size};
  }
  const auto empty = usage.empty_segments.lower_bound({size, 0});
  if (empty == usage.empty_segments.end()) return std::nullopt;
  const auto [segment_size, segment] = *empty;
  // A small buffer must not pin a large segment, unless that was made as a slab.
  if (small &&
      (segment_size <= slab_size(pool) || (state_.segments.at(segment).fresh && segment_size <= kLargestSlab))) {
    return Spot{{segment, 0}, size};
  }
  if (fits_for_reuse(segment_size, size) && segment_size <= quota_left(pool, uid))
    return Spot{{segment, 0}, segment_size};
  return std::nullopt;
}

wire::Grant Broker::add_buffer(ClientId client, const wire::Allocate& allocate, Spot spot) {
  const PoolId pool = allocate.pool;
  const bool zeroed = state_.segments.at(spot.place.segment).fresh && settings_.pools[pool].traits.zeroed_by_system;
  const BufferId buffer = state_.last_id + 1;
  const std::uint32_t cell = state_.pools[pool].cells.next();
  cells_to_reset_.push_back(buffer);
  commit(BufferAdded{buffer, spot.place.segment, spot.place.offset, spot.size, allocate.length, peer_of(client).uid,
                     cell});
  wire::Grant granted = grant(client, {buffer, true});
  granted.zeroed = zeroed;
  return granted;
}

wire::Result Broker::grant_spot(const Call& call, const wire::Allocate& allocate, Spot spot) {
  const PoolId pool = allocate.pool;
  ++(call.missed ? counters_[pool].misses : counters_[pool].hits);
  start_aging();
  const wire::Grant first = add_buffer(call.client, allocate, spot);
  if (allocate.spares == 0) return first;

  // A spare counts as a hit when the client uses it.
  wire::Grants all{{first}};
  const Client& client = state_.clients.at(call.client);
  const PoolUsage& usage = state_.pools[pool];
  while (all.grants.size() <= std::min(allocate.spares, wire::kMaxSpares) && !waits_.any({Topic::Kind::room, pool})) {
    const std::optional<Place> gap = usage.gaps.find(spot.size);
    if (!gap || gap->segment != first.segment || spot.size > quota_left(pool, client.peer.uid) ||
        usage.cells.taken() == shared::kMaxCells || client.slots.taken() == shared::kSlots ||
        state_.usage_of(client.peer.uid).holds >= settings_.limits.holds) {
      break;
    }
    all.grants.push_back(add_buffer(call.client, allocate, {*gap, spot.size}));
    ledgers_.at(call.client).make_spare(all.grants.back().hold);
  }
  return all;
}

Wait Broker::add_segment(Call& call, const wire::Allocate& allocate) {
  const PoolId pool = allocate.pool;
  const memory::Traits& traits = settings_.pools[pool].traits;
  const SegmentId segment = state_.last_id + 1;
  std::uint64_t size = least_size(pool, allocate.length);
  if (is_small(pool, allocate.length)) {
    size = std::min(slab_size(pool), room(pool));
    slab_on_its_way_[pool] = segment;
  } else if (const std::uint64_t fast = round_up(size, traits.fast_granule);
             fast - size <= size / 16 && fast <= std::min(room(pool), quota_left(pool, peer_of(call.client).uid))) {
    size = fast;
  }
  commit(SegmentAdded{segment, pool, size});
  call.missed = true;
  return wait_for_segment(call, segment);
}

// Once is enough for a call: the holds that remain are then watched, and so are new ones while it waits.
void Broker::take_back_cached(Call& call, PoolId pool, Sweep sweep) {
  if (call.swept >= sweep) return;
  call.swept = sweep;
  const Uid uid = peer_of(call.client).uid;
  collect_all_returns();
  sweep_lanes();
  for (const auto& entry : state_.clients) {
    for_each_hold(entry.first, [&](const Hold& hold) {
      const Buffer& buffer = state_.buffers.at(hold.part.buffer);
      if (buffer.daemon_refs > 0 || (sweep != Sweep::all_pools && buffer.pool != pool)) return;
      if (sweep != Sweep::user || buffer.charged_to == uid) watch(entry.first, hold.id);
    });
  }
  free_unheld_buffers();
}

Broker::Outcome Broker::wait_for_room(const Call& call, const wire::Allocate& allocate, const std::string& shortage,
                                      bool elsewhere) {
  if (!expired(call, allocate.timeout)) {
    const Nanos deadline = later_by(call.since, allocate.timeout);
    // Nor does an event tell when the last client lets go of an evictable name.
    const bool retries = elsewhere || state_.pools[allocate.pool].evictable_refs > 0;
    return Wait{{Topic::Kind::room, allocate.pool},
                retries ? std::min(deadline, now_ + kRetryInterval) : deadline,
                least_size(allocate.pool, allocate.length)};
  }
  fail(Code::out_of_memory, "pool ", quote(settings_.pools[allocate.pool].name), " has no room for ",
       format_bytes(allocate.length), ": ", shortage, ". ", who_fills(allocate.pool, peer_of(call.client)),
       "Release or remove something, raise the limit, or give a", allocate.timeout == 0 ? "" : " longer",
       " timeout to wait for room");
}

}  // namespace tensord::broker
