// Names that have opted into being removed: after a time to live, or to make room.

#include <algorithm>

#include "broker/broker.hpp"

namespace tensord::broker {
namespace {

std::uint64_t excess(std::uint64_t amount, std::uint64_t limit) { return amount - std::min(amount, limit); }

// What an allocation would still lack if certain buffers were freed.
class Shortfall {
 public:
  // `gap` is the size of a gap in a slab that would do instead of `room`, or 0.
  Shortfall(const State& state, Uid uid, std::uint64_t quota, std::uint64_t room, std::uint64_t gap)
      : state_(state), uid_(uid), quota_(quota), room_(room), gap_(gap) {}

  [[nodiscard]] bool made_up() const { return quota_ == 0 && room_ == 0; }
  [[nodiscard]] bool eased_by(const Buffer& buffer) const { return room_ > 0 || buffer.charged_to == uid_; }

  void free(const Buffer& buffer) {
    if (buffer.charged_to == uid_) quota_ = excess(quota_, buffer.size);
    const Segment& segment = state_.segments.at(buffer.place.segment);
    if (++freed_[buffer.place.segment] == segment.buffers) {
      room_ = excess(room_, segment.size);
    } else if (room_ > 0 && gap_ != 0 && !segment.tainted && opens_gap(buffer)) {
      room_ = 0;
    }
  }

 private:
  bool opens_gap(const Buffer& buffer) {
    // A cache of equal values never pays for the copy.
    if (buffer.size >= gap_) return true;
    if (!gaps_) gaps_ = state_.pools[buffer.pool].gaps;
    gaps_->add(buffer.place, buffer.size);
    return gaps_->find(gap_).has_value();
  }

  const State& state_;
  Uid uid_;
  std::uint64_t quota_;
  std::uint64_t room_;
  std::uint64_t gap_;
  std::map<SegmentId, std::uint64_t> freed_;
  std::optional<FreeRanges> gaps_;
};

}  // namespace

void Broker::remove_name(const std::string& name) {
  const StoredValue removed{state_.names.at(name).value.parts};
  commit(NameRemoved{name});
  unanchored(removed);
}

void Broker::expire_names() {
  while (!state_.name_expiries.empty() && state_.name_expiries.begin()->first <= now_) {
    remove_name(std::string(state_.name_expiries.begin()->second));
    ++names_expired_;
  }
}

// Removes the least recently used names that nobody holds, if that makes room for the allocation, and otherwise none.
// With `outside_pool`, it is the system that lacks room, by an unknown amount.
bool Broker::evict_for(const Call& call, const wire::Allocate& allocate, bool outside_pool) {
  const PoolId pool = allocate.pool;
  if (state_.pools[pool].evictable_refs == 0) return false;
  const PoolConfig& config = settings_.pools[pool];
  const PoolUsage& usage = state_.pools[pool];
  const std::uint64_t size = least_size(pool, allocate.length);
  const std::uint64_t segment_size = round_up(size, config.traits.granule);
  const std::uint64_t gap = is_small(pool, allocate.length) ? size : 0;
  std::uint64_t room_lacking = segment_size;
  if (!outside_pool) {
    const bool has_gap = gap != 0 && usage.gaps.find(gap);
    room_lacking = has_gap ? 0 : excess(reserved_for_buffers(pool) + segment_size, config.capacity);
  }
  Shortfall shortfall(state_, call.uid,
                      excess(balance_of(usage.charged, call.uid) + size, config.quota.value_or(UINT64_MAX)),
                      room_lacking, gap);

  const auto is_held = [&](const Part& part) {
    collect_releases_on(part.buffer, 0);
    return !state_.buffers.at(part.buffer).holds.empty();
  };
  const auto would_help = [&](const Part& part) {
    const Buffer& buffer = state_.buffers.at(part.buffer);
    return buffer.pool == pool && buffer.daemon_refs == buffer.evictable_refs && shortfall.eased_by(buffer);
  };
  std::vector<std::string> chosen;
  std::map<BufferId, std::uint32_t> anchors_lost;
  for (const auto& [used, name] : state_.evictable_names) {
    if (shortfall.made_up()) break;
    const std::vector<Part> parts = distinct_parts(state_.names.at(name).value);
    if (std::none_of(parts.begin(), parts.end(), would_help) || std::any_of(parts.begin(), parts.end(), is_held))
      continue;
    chosen.push_back(name);
    for (const Part& part : parts) {
      const Buffer& buffer = state_.buffers.at(part.buffer);
      if (buffer.pool == pool && ++anchors_lost[part.buffer] == buffer.daemon_refs) shortfall.free(buffer);
    }
  }
  if (chosen.empty() || !shortfall.made_up()) return false;

  for (const std::string& name : chosen) remove_name(name);
  counters_[pool].evictions += chosen.size();
  free_unheld_buffers();
  return true;
}

}  // namespace tensord::broker
