#pragma once

#include "broker/pools/placement.hpp"

namespace tensord::broker {

// What has run out, and by how much.
struct Lack {
  Uid uid = 0;
  PoolId pool = 0;
  // Only the user's own names can make up for these: its quota in the pool, and its descriptors.
  std::uint64_t quota = 0;
  std::uint64_t own_segments = 0;
  // Anyone's can for these: bytes of the pool's capacity, and segments of any pool.
  std::uint64_t room = 0;
  std::uint64_t segments = 0;
  // If set, a gap that takes this allocation would do instead of room and of segments.
  std::optional<Demand> gap{};
};

// Works out what would still be lacking if certain buffers were freed, and which of them it takes in the end. It
// changes nothing. If the state changes between calls, its answers are merely less exact.
//
// Room comes by whole pages, and in a slab only once all of that is free, so many old buffers could go for nothing. Of
// those it takes just as many bytes as are lacking, the oldest first, so that they do not stay for ever.
class Shortfall {
 public:
  Shortfall(const State& state, const Lack& lack);

  [[nodiscard]] bool made_up() const { return lack_.quota == 0 && lack_.own_segments == 0 && !is_anyones(); }
  // Whether other users' names can still help.
  [[nodiscard]] bool is_anyones() const { return lack_.room > 0 || lack_.segments > 0; }
  // For a buffer of a name with this owner.
  [[nodiscard]] bool eased_by(const Buffer& buffer, Uid owner) const;

  // Call it in the order of their last use.
  void free(BufferId id);
  // Once it is made up: whether this buffer, which must still exist, is among those that it takes.
  [[nodiscard]] bool needs(BufferId id) const;

 private:
  [[nodiscard]] bool eases_quota(const Buffer& buffer) const;
  [[nodiscard]] bool eases_own_segments(const Buffer& buffer) const;
  [[nodiscard]] bool eases_anyones(const Buffer& buffer) const;
  void widen_gap(const Buffer& buffer, const Segment& segment);

  const State& state_;
  Lack lack_;
  std::uint64_t oldest_bytes_left_;
  std::set<BufferId> needed_;
  std::map<SegmentId, std::uint64_t> freed_in_;
  std::set<SegmentId> emptied_;
  // The gaps that the freed buffers would make, with the present ones beside them.
  FreeRanges gaps_;
  bool takes_pages_ = false;
  std::optional<Range> fitting_gap_;
};

}  // namespace tensord::broker
