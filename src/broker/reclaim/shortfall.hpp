#pragma once

#include "broker/state/state.hpp"

namespace tensord::broker {

// What has run out, and by how much.
struct Lack {
  Uid uid = 0;
  PoolId pool = 0;
  // Only the user's own names can make up for these: its quota in the pool, and its descriptors.
  std::uint64_t quota = 0;
  std::uint64_t own_segments = 0;
  // Anyone's can for these: bytes of the pool's segments, and segments of any pool.
  std::uint64_t room = 0;
  std::uint64_t segments = 0;
  // The size of a gap in one of the pool's slabs that would do instead of those two, or 0.
  std::uint64_t gap = 0;
};

// Works out what would still be lacking if certain buffers were freed, and which of them it takes in the end. It
// changes nothing.
//
// A slab gives room only once all of it is free, so most of the old buffers in other slabs would go for nothing. Of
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
  // Once it is made up.
  [[nodiscard]] std::set<BufferId> buffers_to_free() const;

 private:
  [[nodiscard]] bool eases_quota(const Buffer& buffer) const;
  [[nodiscard]] bool eases_own_segments(const Buffer& buffer) const;
  [[nodiscard]] bool eases_anyones(const Buffer& buffer) const;
  [[nodiscard]] std::optional<Place> gap_opened_by(const Buffer& buffer);

  const State& state_;
  Lack lack_;
  std::uint64_t oldest_bytes_left_;
  std::set<BufferId> needed_;
  // Those that are needed only if their segment is emptied, or they lie in the gap.
  std::map<SegmentId, std::vector<BufferId>> freed_;
  std::optional<FreeRanges> gaps_;
  std::optional<Place> gap_;
};

}  // namespace tensord::broker
