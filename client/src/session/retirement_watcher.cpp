#include "session/retirement_watcher.hpp"

#include <pthread.h>

#include <system_error>

#include "base/parallel.hpp"
#include "session/session.hpp"
#include "shared/futex.hpp"

namespace tensord::detail {
namespace {

// Only for the thread that falls asleep just as its session ends and another ledger takes that address.
constexpr Nanos kLongestSleepOnLedger = 600 * kSecond;

void watch_retirements(const std::weak_ptr<Session>& weak) {
  ::pthread_setname_np(::pthread_self(), "tensord-retired");
  std::uint32_t seen = 0;
  while (std::shared_ptr<Session> session = weak.lock()) {
    const std::atomic<std::uint32_t>& word = session->holds().ledger().header().retirements;
    if (const std::uint32_t now = word.load(std::memory_order_acquire); std::exchange(seen, now) != now) {
      try {
        session->call(wire::GetStatus{});
      } catch (const Error&) {
        if (session->gone()) return;
      }
    }
    // If the ledger is unmapped by then, the wait fails at once.
    session.reset();
    shared::futex_wait(word, seen, kLongestSleepOnLedger);
  }
}

}  // namespace

void RetirementWatcher::start(const std::shared_ptr<Session>& session) noexcept {
  if (started_.exchange(true)) return;
  try {
    start_background_thread([weak = std::weak_ptr(session)] { watch_retirements(weak); });
  } catch (const std::system_error&) {
    started_ = false;
  }
}

void RetirementWatcher::stop(std::atomic<std::uint32_t>& retirements) const noexcept {
  if (!started_) return;
  retirements.fetch_add(1);
  shared::futex_wake_all(retirements);
}

}  // namespace tensord::detail
