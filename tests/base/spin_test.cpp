#include "base/spin.hpp"

#include <gtest/gtest.h>

#include <functional>

namespace tensord {
namespace {

// A thread whose time passes only as it looks, and while others have its core.
struct ModelThread {
  static Nanos now() { return time; }
  static void yield() {
    ++yields;
    others();
  }

  static inline Nanos time = 0;
  static inline int yields = 0;
  static inline std::function<void()> others;
};

class Spinning : public testing::Test {
 protected:
  static constexpr Nanos kLimit = 100 * kMicrosecond;

  struct Outcome {
    int polled = 0;
    int succeeded = 0;
    Nanos time = 0;
  };

  Spinning() {
    ModelThread::time = kSecond;
    ModelThread::yields = 0;
    ModelThread::others = [] {};
  }

  // Waits for answers that each take `delay`, unless `answer_at` is changed meanwhile.
  Outcome wait(int times, Nanos delay) {
    Outcome outcome;
    const Nanos start = ModelThread::time;
    for (; times > 0; --times) {
      answer_at = later_by(ModelThread::time, delay);
      bool looked = false;
      outcome.succeeded += spinner.poll([&] { return (looked = true) && (ModelThread::time += 100) >= answer_at; });
      outcome.polled += looked ? 1 : 0;
      if (answer_at != kNever) ModelThread::time = std::max(ModelThread::time, answer_at);
    }
    outcome.time = ModelThread::time - start;
    return outcome;
  }

  BasicSpinner<ModelThread> spinner{kLimit};
  Nanos answer_at = 0;
};

TEST_F(Spinning, MakesNoSystemCallWhileItPays) {
  EXPECT_EQ(wait(1000, kLimit / 2).succeeded, 1000);
  EXPECT_EQ(ModelThread::yields, 0);
}

TEST_F(Spinning, GivesUpWhileItDoesNotPay) {
  EXPECT_LE(wait(10'000, 2 * kLimit).polled, 50);
  EXPECT_LE(wait(10'000, kSecond).polled, 50);
}

TEST_F(Spinning, KeepsItsCoreForAPeerThatIsMerelySlow) {
  wait(1000, kMillisecond);
  EXPECT_EQ(ModelThread::yields, 0);
}

// As with several receivers of one sender, which then need no waking.
TEST_F(Spinning, CountsOnlyItsOwnTimeWhenItSharesACoreWithOtherPolls) {
  ModelThread::others = [] { ModelThread::time += 12 * kMicrosecond; };
  EXPECT_EQ(wait(1000, 2 * kLimit).succeeded, 999);
  const Outcome in_vain = wait(1, kNever);
  EXPECT_EQ(in_vain.succeeded, 0);
  EXPECT_LT(in_vain.time, 4 * kLimit);
}

TEST_F(Spinning, TriesAgainAtOnceInTheNextBurst) {
  wait(600, 2 * kLimit);
  ModelThread::time += 11 * kMillisecond;
  EXPECT_EQ(wait(100, kMicrosecond).succeeded, 100);
}

TEST_F(Spinning, IsTakenUpAgainWithinABurst) {
  wait(10'000, 2 * kLimit);
  wait(256, kLimit / 2);
  EXPECT_EQ(wait(1000, kMicrosecond).succeeded, 1000);
}

// The two then stay runnable, which is what makes the kernel part them.
TEST_F(Spinning, SleepsOnlyOnceForAPeerOnItsOwnCore) {
  ModelThread::others = [&] { answer_at = ModelThread::time += 2 * kMicrosecond; };
  const Outcome sharing = wait(1000, kNever);
  EXPECT_EQ(sharing.succeeded, 999);
  EXPECT_LT(sharing.time, 1000 * 4 * kMicrosecond);

  ModelThread::others = [] {};
  wait(100, 4500);
  ModelThread::yields = 0;
  EXPECT_EQ(wait(1000, 4500).succeeded, 1000);
  EXPECT_EQ(ModelThread::yields, 0);
}

TEST_F(Spinning, ForgivesAPeerThatIsSlowOnce) {
  ModelThread::others = [&] { answer_at = ModelThread::time += ModelThread::yields == 1 ? 5 * kMillisecond : 2000; };
  EXPECT_EQ(wait(1000, kNever).succeeded, 999);
}

TEST_F(Spinning, LosesLittleTimeToABusyNeighbour) {
  ModelThread::others = [] { ModelThread::time += 4 * kMillisecond; };
  const Nanos start = ModelThread::time;
  for (int round = 0; round < 10'000; ++round) {
    wait(1, 2 * kLimit);
    wait(4, kLimit / 2);
  }
  EXPECT_GT(ModelThread::yields, 0);
  EXPECT_LT(ModelThread::time - start, 10'000 * 4 * kLimit * 103 / 100);
}

TEST_F(Spinning, ADeadlineEndsItWithoutCountingAgainstIt) {
  const auto never = [] { return (ModelThread::time += 100) == 0; };
  for (int turn = 0; turn < 100; ++turn) EXPECT_FALSE(spinner.poll(never, ModelThread::time + kLimit / 2));
  EXPECT_EQ(ModelThread::time, kSecond + 100 * kLimit / 2);
  EXPECT_EQ(wait(10, kMicrosecond).succeeded, 10);
}

}  // namespace
}  // namespace tensord
