// The daemon is killed in the middle of an event: the shared words have changed, and the records are lost.

#include <gtest/gtest.h>

#include "broker/desk.hpp"

namespace tensord::test {
namespace {

class Recovery : public testing::Test {
 protected:
  explicit Recovery(memory::Traits traits = {}) : desk(settings_with(traits)) {}

  static broker::Settings settings_with(memory::Traits traits) {
    broker::Settings settings = one_pool(8 * kMiB);
    settings.pools[0].traits = traits;
    return settings;
  }

  // The same broker will do, since recover() replaces its state.
  void lose(const std::function<void()>& event) {
    desk.result(0);
    desk.broker.publish();
    const broker::State journalled = desk.broker.state();
    broker::RecoveredResources remains;
    for (const auto& [id, client] : journalled.clients) remains.ledgers[id] = desk.ledger(id);
    event();
    desk.broker.output() = {};
    desk.broker.recover(journalled, remains, desk.now);
    desk.result(0);
  }

  [[nodiscard]] const broker::State& state() const { return desk.broker.state(); }
  [[nodiscard]] std::uint64_t holds_of(ClientId client) const { return state().clients.at(client).slots.taken(); }

  Desk desk;
  const ClientId alice = desk.alice;
  const ClientId bob = desk.add_client({.uid = 1002});
};

TEST_F(Recovery, CacheThatWasTakenBackForAnotherIsGoneAndThatOtherHoldsNothing) {
  const HoldId cached = desk.allocate(8 * kMiB);
  desk.let_go(alice, cached);
  lose([&] { desk.send(bob, wire::Allocate{0, 8 * kMiB}); });
  EXPECT_FALSE(desk.ledger(alice).try_reuse(cached, 1));
  EXPECT_EQ(holds_of(alice) + holds_of(bob), 0U);
  const HoldId again = desk.allocate(8 * kMiB, bob);
  EXPECT_EQ(desk.ledger(bob).read(again).state, shared::HoldState::in_use);
}

TEST_F(Recovery, CacheThatNobodyTouchedStays) {
  const HoldId cached = desk.allocate(kMiB);
  desk.let_go(alice, cached);
  lose([] {});
  EXPECT_TRUE(desk.ledger(alice).try_reuse(cached, 1));
  EXPECT_EQ(holds_of(alice), 1U);
}

TEST_F(Recovery, ReleaseWhoseNudgeWasTakenFreesItsBuffer) {
  ASSERT_FALSE(desk.ledger(alice).release(desk.allocate(kMiB)));
  lose([&] { desk.broker.handle_release_signal(alice, desk.now); });
  EXPECT_TRUE(state().buffers.empty());
}

TEST_F(Recovery, HoldThatSeemedExclusiveIsSharedAgainWhenTheNameComesBack) {
  const HoldId hold = desk.allocate(kMiB);
  desk.put("name", {{hold}});
  desk.send(alice, wire::Reclaim{hold, kNever});
  lose([&] {
    desk.send(alice, wire::Remove{"name"});
    ASSERT_FALSE(desk.ledger(alice).read(hold).has(shared::kElsewhere));
  });
  EXPECT_TRUE(state().names.contains("name"));
  EXPECT_TRUE(desk.ledger(alice).read(hold).has(shared::kElsewhere));
}

TEST_F(Recovery, ParentDoesNotHearOfAForkThatWasNotRecorded) {
  const HoldId hold = desk.allocate(kMiB);
  const MappedFile memory = MappedFile::zeros(shared::kLedgerBytes);
  const shared::Ledger child(memory.data());
  child.grant(hold, kMiB, 0);
  desk.broker.fork_client(alice, {desk.new_secret(), 1}, child, desk.now);
  EXPECT_EQ(desk.ledger(alice).header().forks_done + child.header().lock_token, 0U);
  desk.broker.publish();
  EXPECT_EQ(desk.ledger(alice).header().forks_done, 1U);
  EXPECT_NE(child.header().lock_token, 0U);
}

TEST_F(Recovery, SegmentThatWasBeingCommittedIsGivenUp) {
  desk.send(alice, wire::Allocate{0, 8 * kMiB});
  desk.broker.output() = {};
  desk.broker.disconnect(alice);
  lose([] {});
  EXPECT_EQ(state().pools[0].reserved, 0U);
}

class RecoveryOfDeviceMemory : public Recovery {
 protected:
  RecoveryOfDeviceMemory() : Recovery({.reusable_after_writer_death = false}) {}
};

TEST_F(RecoveryOfDeviceMemory, WhatADeadWriterHeldIsStillNeverReused) {
  desk.allocate(2 * kMiB, bob);
  lose([&] { desk.broker.remove_client(bob, desk.now); });
  desk.kill(bob);
  EXPECT_TRUE(state().segments.empty());
}

}  // namespace
}  // namespace tensord::test
