#pragma once

#include <cstdint>

namespace tensord::daemon {

// By itself malloc sets small freed blocks aside, and merges all of them when a large one is next asked for. After a
// large eviction, that would be one long pause.
void merge_freed_blocks_at_once();

// Call it as the heap grows. Once that is large, what is added to it gets huge pages, since finding one name among a
// million would otherwise miss the TLB at every step. Without this, such a `get` takes a fifth longer. Another thread
// has the kernel supply those pages ahead of their use.
void enlarge_heap_pages();

// Gives the heap's free pages back to the system. By itself malloc does so only for those at the heap's end, so
// one name that stayed would keep all 60 MiB that 4,000 others had taken, where this leaves under 6 MiB.
//
// `needed` is about how many bytes the daemon's state takes.
class HeapTrimmer {
 public:
  // Trimming visits every free block and splits huge pages, so it waits until much can be gained.
  [[nodiscard]] bool is_due(std::uint64_t needed) const;
  void trim(std::uint64_t needed);

 private:
  // After the last time.
  std::uint64_t needed_ = 0;
  std::uint64_t excess_ = 0;
};

}  // namespace tensord::daemon
