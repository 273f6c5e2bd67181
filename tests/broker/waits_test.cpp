// What a timeout bounds, and what it does not.

#include <gtest/gtest.h>

#include "broker/desk.hpp"

namespace tensord::test {
namespace {

std::optional<Code> failure_of(const wire::Result& result) {
  const auto* failure = std::get_if<wire::Failure>(&result);
  return failure != nullptr ? std::optional(Code(failure->code)) : std::nullopt;
}

TEST(Expire, EndsOnlyThatWaitOfThatClient) {
  Desk desk;
  desk.allocate(6 * kMiB);
  const broker::RequestId name = desk.send(desk.alice, wire::Get{.name = "name", .timeout = 60 * kSecond});
  const broker::RequestId room = desk.send(desk.alice, wire::Allocate{.length = 4 * kMiB, .timeout = 60 * kSecond});
  desk.send(desk.add_client({.uid = 1001}), wire::Expire{name});
  desk.send(desk.alice, wire::Expire{room + 1000});
  EXPECT_TRUE(desk.waits(name));

  desk.send(desk.alice, wire::Expire{name});
  EXPECT_EQ(failure_of(desk.result(name)), Code::timeout);
  EXPECT_TRUE(desk.waits(room));
  desk.send(desk.alice, wire::Expire{room});
  EXPECT_EQ(failure_of(desk.result(room)), Code::out_of_memory);
}

TEST(Expire, LeavesACommitToFinishAndSoDoesTheTimeoutItself) {
  Desk desk;
  // The desk commits the segment only when it is asked for a result.
  const broker::RequestId request = desk.send(desk.alice, wire::Allocate{.length = 4 * kMiB, .timeout = kSecond});
  desk.now += 10 * kSecond;
  desk.send(desk.alice, wire::Expire{request});
  EXPECT_TRUE(desk.broker.output().answers.empty());
  EXPECT_TRUE(desk.granted(request));
}

}  // namespace
}  // namespace tensord::test
