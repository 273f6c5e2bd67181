// What the daemon keeps for each connection, without a daemon.

#include <gtest/gtest.h>

#include "daemon/connections/attachments.hpp"
#include "daemon/connections/charge.hpp"

namespace tensord::test {
namespace {

using daemon::Attachments;

TEST(Charge, ComesBackWhenItEndsAndLeavesTheOthers) {
  std::uint64_t total = 0;
  daemon::Charge lasting(total);
  lasting.set(5);
  {
    daemon::Charge passing(total);
    passing.set(100);
    passing.set(30);
    EXPECT_EQ(total, 35U);
  }
  EXPECT_EQ(total, 5U);
}

TEST(Attachments, TellOnceOfEachRetiredSegmentThatTheClientMayHaveMapped) {
  Attachments attachments;
  attachments.add(Attachments::segment(1, false));
  attachments.add(Attachments::segment(1, true));
  attachments.assume_mapped(2);
  attachments.add(Attachments::control_table(3));
  EXPECT_FALSE(attachments.has(Attachments::segment(2, false)));

  for (const broker::SegmentId segment : {1, 2, 3, 1}) attachments.retire(segment);
  EXPECT_EQ(attachments.take_retired(), (std::vector<broker::SegmentId>{1, 2}));
  EXPECT_TRUE(attachments.take_retired().empty());
  EXPECT_FALSE(attachments.has(Attachments::segment(1, true)));
  EXPECT_TRUE(attachments.has(Attachments::control_table(3)));
}

}  // namespace
}  // namespace tensord::test
