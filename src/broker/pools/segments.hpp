#pragma once

#include <set>

#include "broker/pools/ranges.hpp"

namespace tensord::broker {

// The pools' segments, from being asked for to being retired, and the capacity that they leave.
//
// An empty segment, or a gap in a sparse one, stays for reuse. It goes when its room is needed, or by the second aging
// that finds it unused. An aging is due only while there may be something to give back, so an idle daemon has no timer.
class Segments {
 public:
  explicit Segments(Context& context) : context_(context), shared_on_its_way_(shared::kMaxPools) {}

  // What can be committed now.
  [[nodiscard]] std::uint64_t room(PoolId pool) const;
  // What would stay reserved if all that is unused were given back.
  [[nodiscard]] std::uint64_t reserved_for_buffers(PoolId pool) const;
  // Whether that would leave this much room.
  [[nodiscard]] bool can_make_room(PoolId pool, std::uint64_t size) const;
  // Gives back what is unused, the largest first, until there is. It needs can_make_room(). Like retire_unused(), it
  // returns false if it has done enough for one event, and must be called again.
  bool make_room(PoolId pool, std::uint64_t size);
  bool retire_unused(PoolId pool);
  [[nodiscard]] std::size_t count_empty() const;
  // For its descriptor. There must be one.
  void retire_one_empty();
  // Those whose descriptors count against this user.
  void retire_empty_of(Uid maker);

  // Each asks the server for memory, and returns the id that the server's answer will have. Calls can wait for that id.
  // It is `for_many` if other allocations should wait for it instead of asking for more.
  SegmentId add(PoolId pool, std::uint64_t size, bool for_many);
  SegmentId add_sparse(PoolId pool, std::uint64_t size, std::optional<Uid> maker);
  RangeId add_range(const Range& range, bool for_many);
  // The id of such memory, or 0.
  [[nodiscard]] std::uint64_t shared_on_its_way(PoolId pool) const { return shared_on_its_way_[pool]; }
  // The server's answers. `range` is 0 for a whole segment.
  void committed(SegmentId segment, RangeId range);
  void failed(SegmentId segment, RangeId range, const wire::Failure& failure);

  // None of it is given out again, because someone who is no longer a client may still write to it.
  void taint(SegmentId segment);
  // Call these when a buffer has been made in a pool, and when some of a segment has come free.
  void note_use(PoolId pool);
  void note_free(SegmentId segment);
  void retire(SegmentId segment);

  [[nodiscard]] Nanos next_aging() const { return next_aging_; }
  // Makes sure that an aging is due within one linger period.
  void start_aging();
  [[nodiscard]] std::uint64_t agings_asked_for() const { return agings_asked_for_; }
  // Returns the segments that were emptied since the previous aging.
  std::set<SegmentId> begin_aging();
  // Retires the other empty ones. `holds_remain` says whether clients' caches need another aging.
  void finish_aging(const std::set<SegmentId>& recent, bool holds_remain);

 private:
  [[nodiscard]] std::vector<SegmentId> empty_in(PoolId pool) const;
  void forget_on_its_way(std::uint64_t id);

  Context& context_;
  Ranges ranges_{context_};
  std::vector<std::uint64_t> shared_on_its_way_;  // By pool.
  std::set<SegmentId> emptied_since_aging_;
  Nanos next_aging_ = kNever;
  std::uint64_t agings_asked_for_ = 0;
};

}  // namespace tensord::broker
