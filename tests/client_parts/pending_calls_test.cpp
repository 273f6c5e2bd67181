#include "connection/pending_calls.hpp"

#include <gtest/gtest.h>

namespace tensord::detail {
namespace {

using Ids = std::vector<std::uint64_t>;

class Calls : public testing::Test {
 protected:
  PendingCall& send(wire::Call call) {
    PendingCall& pending = calls.add(std::move(call), 0);
    calls.note_sent(pending, socket);
    return pending;
  }
  void reply_to(std::uint64_t id, Ids retired = {}) {
    Response response;
    response.reply.id = id;
    response.reply.retired = std::move(retired);
    calls.deliver(std::move(response));
  }

  std::atomic<bool> in_doubt = false;
  PendingCalls calls{in_doubt};
  std::shared_ptr<DaemonSocket> socket = std::make_shared<DaemonSocket>(wire::socket_pair().first);
};

TEST_F(Calls, AReplyIsAcknowledgedOnceAndOnlyIfItWasTaken) {
  PendingCall& taken = send(wire::GetStatus{});
  PendingCall& interrupted = send(wire::GetStatus{});
  const Ids ids{taken.request.id, interrupted.request.id};
  for (const std::uint64_t id : ids) reply_to(id);
  calls.take_response(taken);
  EXPECT_EQ(calls.remove(taken), std::nullopt);
  EXPECT_EQ(calls.remove(interrupted), ids[1]);
  EXPECT_EQ(send(wire::GetStatus{}).request.received, Ids{ids[0]});
  EXPECT_EQ(send(wire::GetStatus{}).request.received, Ids{});
}

TEST_F(Calls, OnlyTheReplyToALaterRequestEndsTheDoubtAboutAPut) {
  const std::uint64_t earlier = send(wire::GetStatus{}).request.id;
  EXPECT_EQ(calls.remove(calls.add(wire::Put{}, 0)), std::nullopt);
  EXPECT_FALSE(in_doubt) << "it was never sent";
  EXPECT_NE(calls.remove(send(wire::Put{})), std::nullopt);
  reply_to(earlier);
  EXPECT_TRUE(in_doubt);
  reply_to(send(wire::GetStatus{}).request.id);
  EXPECT_FALSE(in_doubt);
}

TEST_F(Calls, SegmentsThatAStrayReplyRetiresComeWithTheNextResponse) {
  reply_to(calls.next_id(), {7});
  for (const Ids& expected : {Ids{8, 7}, Ids{8}}) {
    PendingCall& call = send(wire::GetStatus{});
    reply_to(call.request.id, {8});
    EXPECT_EQ(calls.take_response(call).reply.retired, expected);
  }
}

}  // namespace
}  // namespace tensord::detail
