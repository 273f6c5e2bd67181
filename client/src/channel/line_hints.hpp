#pragma once

#include <atomic>

namespace tensord::detail {

// Starts fetching a line that another core has and this one is about to write. GCC's builtin only fetches it for
// reading unless the whole program is built for newer processors.
inline void prefetch_for_writing(const void* address) {
#if defined(__x86_64__)
  asm("prefetchw %0" : : "m"(*static_cast<const char*>(address)));
#else
  __builtin_prefetch(address, 1);
#endif
}

// The cache lines that a session is likely to write next, if it goes on using the lane that it used last. Fetching one
// from another core can take longer than all the rest of a message, so it is begun early. These need no lock: they are
// only prefetched, and their link may be gone.
class LineHints {
 public:
  void note_lending(const void* loan, const void* next_entry) {
    newest_loan_.store(loan, std::memory_order_relaxed);
    next_entry_.store(next_entry, std::memory_order_relaxed);
  }
  // When a message has come. It often answers the last one, whose buffer the next allocation will then look for.
  void expect_allocation() const { prefetch_for_writing(newest_loan_.load(std::memory_order_relaxed)); }
  // Only just before it, because a receiver that polls takes the line back.
  void expect_sending() const { prefetch_for_writing(next_entry_.load(std::memory_order_relaxed)); }

 private:
  std::atomic<const void*> newest_loan_ = this;
  std::atomic<const void*> next_entry_ = this;
};

}  // namespace tensord::detail
