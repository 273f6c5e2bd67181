#pragma once

#include "broker/policy/limits.hpp"
#include "broker/pools/segments.hpp"

namespace tensord::broker {

// What one allocation needs of a pool.
struct Demand {
  PoolId pool = 0;
  Uid uid = 0;
  std::uint64_t length = 0;        // As asked for.
  bool small = false;              // Whether it can share a page with others, and lie in a slab.
  bool sparse = false;             // Whether it goes into a sparse segment.
  bool fills_gaps = false;         // Whether a gap will do.
  std::uint64_t alignment = 0;     // Of its place.
  std::uint64_t size = 0;          // The least that its buffer takes.
  std::uint64_t segment_size = 0;  // The least that must be committed for it.
};

// Where a new buffer goes, and how much it takes there.
struct Spot {
  Place place;
  std::uint64_t size = 0;
};

// The tightest gap that the demand may use.
std::optional<Place> find_gap(const PoolUsage& usage, const Demand& demand);

// Where buffers go. Where the pool and the client allow it, all but the largest share sparse segments. Otherwise small
// ones share slabs, and others get a segment of their own. It only proposes, and changes nothing.
class Placement {
 public:
  Placement(const Context& context, const Limits& limits, const Segments& segments)
      : context_(context), limits_(limits), segments_(segments) {}

  [[nodiscard]] Demand demand_for(PoolId pool, std::uint64_t length, const Call& call) const;
  // In memory that the pool has already.
  [[nodiscard]] std::optional<Spot> find_spot(const Demand& demand) const;
  // The pool must have room for the demand's segment_size.
  [[nodiscard]] std::uint64_t size_of_new_segment(const Demand& demand) const;
  // What to commit for a demand that is sparse, if a segment has holes and the pool room enough.
  [[nodiscard]] std::optional<Range> find_range(const Demand& demand) const;
  [[nodiscard]] std::uint64_t size_of_sparse_segment(const Demand& demand) const;

 private:
  [[nodiscard]] std::optional<Range> extend_gap(const Demand& demand, const Range& gap) const;
  [[nodiscard]] Range up_to_huge_page(PoolId pool, Range range, Place hole) const;
  [[nodiscard]] std::uint64_t slab_size(PoolId pool) const;

  const Context& context_;
  const Limits& limits_;
  const Segments& segments_;
};

}  // namespace tensord::broker
