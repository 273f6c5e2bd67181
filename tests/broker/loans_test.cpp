// What the broker does with loans, in orders of events that real processes reach only by chance.

#include <gtest/gtest.h>

#include "broker/desk.hpp"

namespace tensord::test {
namespace {

// Alice has sent Bob one message, which is still queued.
class LentBuffer : public testing::Test {
 protected:
  LentBuffer() {
    desk.ask<wire::Joined>(wire::Join{"c"});
    receiver = desk.ask<wire::Joined>(wire::Join{.channel = "c", .receiver = true, .depth = kTerms.depth}, bob).end;
    const broker::LinkId link = state.channels.links.begin()->first;
    desk.broker.attach_link(link, memory.data());
    lane = shared::lane_id(link, shared::Side::sender);

    desk.ledger(desk.alice).set_flags(lent.hold, shared::kLent);
    const shared::Lane words = shared::Link(memory.data(), kTerms).lane(shared::Side::sender);
    words.header->loans_used = 1;
    words.loans[0].name_buffer(0, lent.buffer);
    words.loans[0].lend(1, 1);
    words.entry(1).position = 1;
    desk.broker.publish();
  }

  // Whether a child of `parent` gets a hold, if its ledger lists the buffer as on loan under `hold`.
  bool child_gets(broker::BufferId buffer, ClientId parent, HoldId hold = shared::kSlots, std::uint32_t loans = 1) {
    const MappedFile file = MappedFile::zeros(shared::kLedgerBytes);
    const shared::Ledger ledger(file.data());
    ledger.grant(hold, 100, shared::kElsewhere | shared::kWatched);
    ledger.entry(hold + loans).length = buffer;
    const ClientId child = desk.broker.fork_client(parent, {desk.new_secret(), 1, hold, loans}, ledger, desk.now);
    desk.broker.publish();
    const bool got = state.clients.at(child).find_hold(hold) != nullptr;
    desk.broker.remove_client(child, desk.now);
    return got;
  }

  static constexpr shared::LinkTerms kTerms{.depth = 2};
  MappedFile memory = MappedFile::zeros(shared::Link::bytes(kTerms));
  Desk desk;
  const broker::State& state = desk.broker.state();
  const ClientId bob = desk.add_client({.uid = 1001});
  const wire::Grant lent = desk.ask<wire::Grant>(wire::Allocate{0, 100});
  broker::EndId receiver = 0;
  shared::LaneId lane = 0;
};

TEST_F(LentBuffer, IsFreedWhenItsReceiverLeavesBeforeTheSendersReleaseIsHeardOf) {
  ASSERT_EQ(desk.ask<wire::Holders>(wire::CountHolders{lent.hold}).others, 1);
  std::ignore = desk.ledger(desk.alice).release(lent.hold);
  desk.ask<wire::Done>(wire::Leave{receiver}, bob);
  EXPECT_TRUE(state.buffers.empty());
  EXPECT_TRUE(state.channels.links.empty());
}

TEST_F(LentBuffer, KeepsItsVersionWhenABorrowIsSentAgain) {
  const wire::Request borrow{.id = 1000, .call = wire::Borrow{lane, {lent.buffer}}};
  const auto ask = [&] {
    desk.broker.handle(bob, borrow, desk.now);
    desk.broker.publish();
    return std::get<wire::Grants>(desk.result(borrow.id));
  };
  shared::ControlCell& cell = desk.control_table(0)[lent.cell];
  const std::uint64_t version = cell.increment_version();
  const wire::Grants first = ask();
  ASSERT_NE(first.grants.at(0).hold, 0);
  EXPECT_EQ(ask(), first);
  EXPECT_EQ(cell.version(), version);
}

TEST_F(LentBuffer, GoesToAChildOfItsReceiverAndToNoOtherThatListsIt) {
  const broker::BufferId never_lent = desk.ask<wire::Grant>(wire::Allocate{0, 100}).buffer;
  EXPECT_FALSE(child_gets(never_lent, bob));
  EXPECT_FALSE(child_gets(never_lent + 1000, bob));
  EXPECT_FALSE(child_gets(lent.buffer, desk.add_client({.uid = 1001})));
  EXPECT_FALSE(child_gets(lent.buffer, bob, shared::kSlots + 1000));
  EXPECT_FALSE(child_gets(lent.buffer, bob, shared::kSlots, shared::kSlots / 2 + 1));
  EXPECT_TRUE(child_gets(lent.buffer, bob));
}

}  // namespace
}  // namespace tensord::test
