#include "base/parallel.hpp"

#include <sched.h>

#include <algorithm>
#include <atomic>
#include <csignal>
#include <exception>
#include <system_error>
#include <thread>
#include <vector>

#include "base/at_exit.hpp"

namespace tensord {

unsigned usable_cores() {
  cpu_set_t set;
  if (::sched_getaffinity(0, sizeof set, &set) == 0) return CPU_COUNT(&set);
  return std::max(1U, std::thread::hardware_concurrency());
}

void parallel_for(std::size_t count, unsigned threads, const std::function<void(std::size_t)>& task) {
  std::atomic<std::size_t> next = 0;
  std::atomic<bool> failed = false;
  std::exception_ptr failure;
  const auto work = [&] {
    try {
      for (std::size_t index = next++; index < count && !failed; index = next++) task(index);
    } catch (...) {
      if (!failed.exchange(true)) failure = std::current_exception();
    }
  };

  {
    std::vector<std::jthread> helpers;
    try {
      while (helpers.size() + 1 < std::min<std::size_t>(threads, count)) helpers.emplace_back(work);
    } catch (const std::system_error&) {
      // At the process's thread limit, the threads that did start do all the work.
    }
    work();
  }
  if (failure) std::rethrow_exception(failure);
}

void start_background_thread(std::function<void()> body) {
  sigset_t all;
  sigset_t before;
  ::sigfillset(&all);
  ::pthread_sigmask(SIG_SETMASK, &all, &before);
  const AtExit restore([&] { ::pthread_sigmask(SIG_SETMASK, &before, nullptr); });
  std::thread(std::move(body)).detach();
}

}  // namespace tensord
