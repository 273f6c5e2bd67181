// What goes wrong in the faulty daemon. The linker turns each call of a function F to __wrap_F, and __real_F to F.

#include <cstdlib>
#include <ctime>

// NOLINTBEGIN(*-reserved-identifier,*-identifier-naming,concurrency-mt-unsafe)
extern "C" {

// FAULT_TIME_OF_DAY makes the clock stand still at that many seconds after 1970.
int __real_clock_gettime(clockid_t clock, timespec* now);
int __wrap_clock_gettime(clockid_t clock, timespec* now) {
  const char* seconds = clock == CLOCK_REALTIME ? std::getenv("FAULT_TIME_OF_DAY") : nullptr;
  if (seconds == nullptr) return __real_clock_gettime(clock, now);
  *now = {.tv_sec = std::strtol(seconds, nullptr, 10)};
  return 0;
}
}
// NOLINTEND(*-reserved-identifier,*-identifier-naming,concurrency-mt-unsafe)
