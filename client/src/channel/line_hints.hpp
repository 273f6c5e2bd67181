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
  void after_lending(const void* loan, const void* next_entry) {
    newest_loan_.store(loan, kRelaxed);
    next_entry_.store(next_entry, kRelaxed);
    entry_of_answer_.store(this, kRelaxed);
  }
  // A message often answers the last one, whose buffer the next allocation will then look for.
  void after_arrival() {
    prefetch_for_writing(newest_loan_.load(kRelaxed));
    entry_of_answer_.store(next_entry_.load(kRelaxed), kRelaxed);
  }
  // A receiver that polls takes an entry's line back, so that is fetched no sooner than these two do it.
  void before_allocating() const { prefetch_for_writing(entry_of_answer_.load(kRelaxed)); }
  void before_sending() const { prefetch_for_writing(next_entry_.load(kRelaxed)); }

 private:
  static constexpr std::memory_order kRelaxed = std::memory_order_relaxed;

  std::atomic<const void*> newest_loan_ = this;
  std::atomic<const void*> next_entry_ = this;
  // The next entry, if a message has come since the last was sent.
  std::atomic<const void*> entry_of_answer_ = this;
};

}  // namespace tensord::detail
