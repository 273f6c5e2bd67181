#pragma once

#include <set>

#include "broker/core/context.hpp"

namespace tensord::broker {

// The pools' segments, from being asked for to being retired, and the capacity that they leave.
//
// An empty segment stays for reuse. It is retired when its room is needed, or by the second aging that finds it
// unused. An aging is due only while there may be something to give back, so an idle daemon has no timer.
class Segments {
 public:
  explicit Segments(Context& context) : context_(context), slab_on_its_way_(shared::kMaxPools) {}

  // What a new segment can have now.
  [[nodiscard]] std::uint64_t room(PoolId pool) const;
  // What retiring all empty segments would leave reserved.
  [[nodiscard]] std::uint64_t reserved_for_buffers(PoolId pool) const;
  // Whether retiring empty segments would leave this much room.
  [[nodiscard]] bool can_make_room(PoolId pool, std::uint64_t size) const;
  // Retires empty segments, the largest first, until there is. It needs can_make_room().
  void make_room(PoolId pool, std::uint64_t size);

  // Asks the server for a segment. That answers with committed() or failed().
  SegmentId add(PoolId pool, std::uint64_t size, bool is_slab);
  // The slab that has been asked for and not yet committed, or 0.
  [[nodiscard]] SegmentId slab_on_its_way(PoolId pool) const { return slab_on_its_way_[pool]; }
  // Each wakes the calls that wait for this segment.
  void committed(SegmentId segment);
  void failed(SegmentId segment, const wire::Failure& failure);

  // None of it is given out again, because someone who is no longer a client may still write to it.
  void taint(SegmentId segment);
  // It is empty, and stays for reuse.
  void keep(SegmentId segment);
  void retire(SegmentId segment);
  void retire_empty(PoolId pool);

  [[nodiscard]] Nanos next_aging() const { return next_aging_; }
  // Makes sure that an aging is due within one linger period.
  void start_aging();
  // Returns the segments that were emptied since the previous aging.
  std::set<SegmentId> begin_aging() { return std::exchange(emptied_since_aging_, {}); }
  // Retires the other empty ones. `holds_remain` says whether clients' caches need another aging.
  void finish_aging(const std::set<SegmentId>& recent, bool holds_remain);

 private:
  void forget_slab(SegmentId segment);

  Context& context_;
  std::vector<SegmentId> slab_on_its_way_;  // By pool.
  std::set<SegmentId> emptied_since_aging_;
  Nanos next_aging_ = kNever;
};

// No event tells of memory or descriptors that come free outside the pool, so an allocation short of them tries again.
inline constexpr Nanos kRoomRetryInterval = 250 * kMillisecond;

}  // namespace tensord::broker
