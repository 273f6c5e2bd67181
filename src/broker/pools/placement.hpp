#pragma once

#include "broker/policy/limits.hpp"
#include "broker/pools/segments.hpp"

namespace tensord::broker {

// What one allocation needs of a pool.
struct Demand {
  PoolId pool = 0;
  Uid uid = 0;
  std::uint64_t length = 0;        // As asked for.
  bool small = false;              // Whether it shares a slab with others.
  std::uint64_t size = 0;          // The least that its buffer takes.
  std::uint64_t segment_size = 0;  // The least that a new segment for it takes.
};

// Where a new buffer goes, and how much it takes there.
struct Spot {
  Place place;
  std::uint64_t size = 0;
};

// Where buffers go: small ones into the tightest gap of a slab, and others into a segment of their own. It only
// proposes, and changes nothing.
class Placement {
 public:
  Placement(const Context& context, const Limits& limits, const Segments& segments)
      : context_(context), limits_(limits), segments_(segments) {}

  [[nodiscard]] Demand demand_for(PoolId pool, std::uint64_t length, Uid uid) const;
  // In memory that the pool has already.
  [[nodiscard]] std::optional<Spot> find_spot(const Demand& demand) const;
  // The pool must have room for the demand's segment_size.
  [[nodiscard]] std::uint64_t size_of_new_segment(const Demand& demand) const;

 private:
  [[nodiscard]] std::uint64_t slab_size(PoolId pool) const;

  const Context& context_;
  const Limits& limits_;
  const Segments& segments_;
};

}  // namespace tensord::broker
