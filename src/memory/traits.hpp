#pragma once

#include <cstdint>

namespace tensord::memory {

// All that the broker knows of a kind of memory.
struct Traits {
  // A segment's size is a multiple of `granule`, and of `fast_granule` where that wastes little.
  std::uint64_t granule = 4096;
  std::uint64_t fast_granule = 4096;
  // Whether several buffers can share a segment.
  bool divisible = true;
  // Whether the system zeroes new segments. If not, the client does when zeros are asked for.
  bool zeroed_by_system = true;
  bool read_only_descriptor = true;
  // False where a dead process's writes may still land, as a GPU's do.
  bool reusable_after_writer_death = true;
  // False where a retired segment's memory stays until every client has unmapped it.
  bool discardable = true;
  // Whether a segment can be committed and given back a range at a time.
  bool sparse = false;
  // Its segments are made and freed by a device's driver, which may be slow or hang.
  bool through_driver = false;
  // Someone else's memory: it goes back with its last holder and is never pooled.
  bool foreign = false;
};

}  // namespace tensord::memory
