#pragma once

#include "broker/core/context.hpp"

namespace tensord::broker {

// The ranges of sparse segments, from being committed to going back to the system. A range in which a client may have
// locked pages is never punched, since a device would go on using the old pages. It is a part of Segments.
class Ranges {
 public:
  explicit Ranges(Context& context) : context_(context), unused_(shared::kMaxPools) {}

  // Asks the server to commit it. That answers with committed() or failed().
  RangeId add(const Range& range);
  void committed(RangeId range, SegmentId segment);
  void failed(RangeId range, SegmentId segment);

  // Gives back about this much of the pool's gaps, the largest first. It stops after a few hundred, and then returns
  // false.
  bool give_back(PoolId pool, std::uint64_t bytes, std::uint64_t least_gap = 0);

  // Call it when some of the pool's gaps have been used.
  void note_use(PoolId pool);
  void begin_aging(PoolId pool);
  // Gives back as much as has been unused since the aging before. Returns whether another aging could find more.
  bool finish_aging(PoolId pool);

 private:
  // Gaps are interchangeable, so it is only their bytes that age.
  struct Unused {
    std::uint64_t least = 0;   // Since the last aging.
    std::uint64_t recent = 0;  // During an aging: what was in use at some time since the last.
  };

  Context& context_;
  std::vector<Unused> unused_;  // By pool.
};

}  // namespace tensord::broker
