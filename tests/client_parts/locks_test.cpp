#include <gtest/gtest.h>

#include <thread>

#include "channel/channel_link.hpp"
#include "session/session.hpp"

namespace tensord::detail {
namespace {

// What must not compile: a proof out of nothing or from another mutex, and guarded state without a proof.
static_assert(std::is_convertible_v<Lock&, Locked> && std::is_empty_v<Locked>);
static_assert(!std::is_default_constructible_v<Locked> && !std::is_constructible_v<Locked, SessionMutex&>);
static_assert(!std::is_constructible_v<Locked, ConnectionLock&> && !std::is_constructible_v<ConnectionLocked, Lock&>);
static_assert(std::is_invocable_v<Guarded<int, Locked>&, Lock&>);
static_assert(!std::is_invocable_v<Guarded<int, Locked>&> &&
              !std::is_invocable_v<Guarded<int, Locked>&, ConnectionLock&>);
// A function that has promised to keep the lock cannot call one that lets go of it.
static_assert(std::is_invocable_v<decltype(&Borrower::trade_loans_for_holds), Borrower&, Lock&>);
static_assert(!std::is_invocable_v<decltype(&Borrower::trade_loans_for_holds), Borrower&, Locked&>);

TEST(SessionMutex, LosesNoUpdateAmongThreadsThatSleepOnIt) {
  constexpr int kThreads = 4;
  constexpr int kTurns = 500;
  SessionMutex mutex;
  Guarded<int, Locked> count;
  {
    std::vector<std::jthread> threads(kThreads);
    for (std::jthread& thread : threads) {
      thread = std::jthread([&] {
        for (int turn = 0; turn < kTurns; ++turn) {
          const Lock lock(mutex);
          const int before = count(lock);
          if (turn % 50 == 0) std::this_thread::yield();
          count(lock) = before + 1;
        }
      });
    }
  }
  EXPECT_EQ(count(Lock(mutex)), kThreads * kTurns);
}

}  // namespace
}  // namespace tensord::detail
