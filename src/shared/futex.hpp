#pragma once

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <climits>
#include <cstdint>

#include "base/time.hpp"

// Futexes on words that several processes map.
namespace tensord::shared {

// Sleeps while the word has this value, until a wake, a signal or the timeout.
inline void futex_wait(const std::atomic<std::uint32_t>& word, std::uint32_t value, Nanos timeout) {
  const timespec duration = to_timespec(timeout);
  ::syscall(SYS_futex, &word, FUTEX_WAIT, value, &duration);
}

inline void futex_wake_one(const std::atomic<std::uint32_t>& word) { ::syscall(SYS_futex, &word, FUTEX_WAKE, 1); }
inline void futex_wake_all(const std::atomic<std::uint32_t>& word) { ::syscall(SYS_futex, &word, FUTEX_WAKE, INT_MAX); }

}  // namespace tensord::shared
