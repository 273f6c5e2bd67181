#include "threads/background.hpp"

#include <pthread.h>

#include <algorithm>
#include <system_error>

#include "base/interrupt.hpp"
#include "base/parallel.hpp"
#include "base/scheduler.hpp"

namespace tensord::detail {

bool finish_in_background(std::function<bool()> step) noexcept {
  try {
    start_background_thread([step = std::move(step)] {
      ::pthread_setname_np(::pthread_self(), "tensord-backlog");
      for (Nanos pause = 100 * kMicrosecond; !step(); pause = std::min(2 * pause, kSleepSlice)) nap(pause);
    });
    return true;
  } catch (const std::system_error&) {
    return false;
  }
}

}  // namespace tensord::detail
