#include "base/spin.hpp"

#include <gtest/gtest.h>

#include <thread>

namespace tensord {
namespace {

// How many of that many waits in vain it polls in.
int polls_in(Spinner& spinner, int waits) {
  int polls = 0;
  for (int wait = 0; wait < waits; ++wait) {
    bool looked = false;
    spinner.poll([&] { return !(looked = true); });
    polls += looked ? 1 : 0;
  }
  return polls;
}

TEST(Spinner, GivesUpWhileItDoesNotPayAndTriesAgainInTheNextBurst) {
  int tried_again = 0;
  for (int burst = 0; burst < 4; ++burst) {
    Spinner spinner(1);
    EXPECT_LT(polls_in(spinner, 600), 100);
    std::this_thread::sleep_for(std::chrono::milliseconds(11));  // The pause is the input.
    tried_again += polls_in(spinner, 1);
  }
  // This thread may also be paused near the end of a burst.
  EXPECT_GE(tried_again, 2);
}

}  // namespace
}  // namespace tensord
