#include "broker/reclaim/evictor.hpp"

#include <algorithm>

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

bool Evictor::evict_for_pool(const Demand& demand) {
  const bool has_gap = demand.small && context_.usage(demand.pool).gaps.find(demand.size);
  const std::uint64_t reserved = segments_.reserved_for_buffers(demand.pool) + demand.segment_size;
  return evict(demand, has_gap ? 0 : excess(reserved, context_.config(demand.pool).capacity));
}

bool Evictor::evict(const Demand& demand, std::uint64_t room_lacking) {
  const State& state = context_.state();
  const PoolId pool = demand.pool;
  if (state.pools[pool].evictable_refs == 0) return false;
  const std::uint64_t charged = balance_of(state.pools[pool].charged, demand.uid) + demand.size;
  Shortfall shortfall(state, demand.uid, excess(charged, context_.config(pool).quota.value_or(UINT64_MAX)),
                      room_lacking, demand.small ? demand.size : 0);

  const auto is_held = [&](const Part& part) {
    holds_.collect_releases_on(part.buffer, 0);
    return !context_.buffer(part.buffer).holds.empty();
  };
  const auto would_help = [&](const Part& part) {
    const Buffer& buffer = context_.buffer(part.buffer);
    return buffer.pool == pool && buffer.daemon_refs == buffer.evictable_refs && shortfall.eased_by(buffer);
  };
  std::vector<std::string> chosen;
  std::map<BufferId, std::uint32_t> refs_lost;
  for (const auto& [used, name] : state.evictable_names) {
    if (shortfall.made_up()) break;
    const std::vector<Part> parts = distinct_parts(state.names.at(name).value);
    if (std::none_of(parts.begin(), parts.end(), would_help) || std::any_of(parts.begin(), parts.end(), is_held))
      continue;
    chosen.push_back(name);
    for (const Part& part : parts) {
      const Buffer& buffer = context_.buffer(part.buffer);
      if (buffer.pool == pool && ++refs_lost[part.buffer] == buffer.daemon_refs) shortfall.free(buffer);
    }
  }
  if (chosen.empty() || !shortfall.made_up()) return false;

  for (const std::string& name : chosen) names_.remove(name);
  context_.counters().pools[pool].evictions += chosen.size();
  collector_.free_unheld_buffers();
  return true;
}

}  // namespace tensord::broker
