// Limits for each user, and new rules for a broker that runs.

#include <gtest/gtest.h>

#include "broker/desk.hpp"
#include "support/expect.hpp"

namespace tensord::test {
namespace {

broker::Settings limited(const broker::UserLimits& limits) {
  broker::Settings settings = one_pool(64 * kMiB);
  settings.limits = limits;
  return settings;
}

TEST(UserLimits, NamesTicketsAndHoldsStopOneUserOnly) {
  Desk desk(limited({.names = 2, .tickets = 1, .holds = 2}));
  const wire::Value value{{desk.allocate(1)}};
  for (const char* name : {"a", "b", "b"}) desk.put(name, value);
  EXPECT_ERROR(out_of_memory, "user 1001 has reached its limit of 2 names; remove some, or raise limits.names",
               desk.put("c", value));
  const auto share = [&] { desk.ask<wire::Done>(wire::Share{desk.new_secret(), value, kSecond, 1}); };
  share();
  EXPECT_ERROR(out_of_memory, "limits.tickets", share());
  desk.ask<wire::Found>(wire::Get{"a"}, desk.add_client({.uid = 1001}));
  EXPECT_ERROR(out_of_memory, "limits.holds", desk.ask<wire::Found>(wire::Get{"a"}));

  const ClientId bob = desk.add_client({.uid = 1002});
  desk.ask<wire::Published>(wire::Put{"c", {{desk.allocate(1, bob)}}}, bob);
  desk.ask<wire::Done>(wire::Remove{"a"});
  desk.put("d", value);
}

TEST(UserLimits, SegmentsAndClientsShareAUsersDescriptors) {
  Desk desk(limited({.descriptors = broker::kDescriptorsPerClient + 2}));
  desk.allocate(2 * kMiB);
  desk.let_go(desk.alice, desk.allocate(2 * kMiB));
  desk.allocate(4 * kMiB);
  EXPECT_ERROR(out_of_memory, "limits.descriptors", desk.allocate(2 * kMiB));
  EXPECT_ERROR(out_of_memory, "limits.descriptors", desk.add_client({.uid = 1001}));
  desk.allocate(100);
  const ClientId root = desk.add_client({});
  for (int count = 0; count < 8; ++count) desk.allocate(2 * kMiB, root);
}

TEST(UserLimits, ChannelEndsCountAndLinksCountAgainstTheirReceiver) {
  Desk desk(limited({.descriptors = broker::kDescriptorsPerClient + 2 * (broker::ChannelState::kSocketsOfEnd +
                                                                         broker::ChannelState::kDescriptorsOfLink)}));
  const ClientId bob = desk.add_client({.uid = 1002});
  const wire::Join receive{.channel = "c", .receiver = true, .depth = 1};
  desk.ask<wire::Joined>(wire::Join{"c"});
  const std::uint64_t end = desk.ask<wire::Joined>(receive, bob).end;
  desk.ask<wire::Joined>(receive, bob);
  EXPECT_ERROR(out_of_memory, "limits.descriptors", desk.ask<wire::Joined>(receive, bob));
  desk.ask<wire::Done>(wire::Leave{end}, bob);
  desk.ask<wire::Joined>(receive, bob);
  for (int count = 0; count < 4; ++count) desk.ask<wire::Joined>(wire::Join{"c"});
  desk.kill(bob);
  desk.kill(desk.alice);
  EXPECT_TRUE(desk.broker.state().users.empty());
}

TEST(UserLimits, ForksGoAQuarterFurtherAndARefusedOneIsStillHandled) {
  Desk desk(limited({.connections = 4}));
  for (int count = 1; count < 4; ++count) desk.add_client({.uid = 1001});
  EXPECT_ERROR(out_of_memory, "limits.connections", desk.add_client({.uid = 1001}));
  desk.fork(desk.alice, {});
  const std::uint64_t handled = desk.ledger(desk.alice).header().forks_done;
  EXPECT_ERROR(out_of_memory, "limits.connections", desk.fork(desk.alice, {}));
  EXPECT_GT(desk.ledger(desk.alice).header().forks_done, handled);
}

TEST(UserLimits, ForksOfRootStopNearTheDaemonsBudget) {
  broker::Settings settings = one_pool(8 * kMiB);
  settings.descriptors = 64;
  Desk desk(settings);
  const ClientId root = desk.add_client({});
  EXPECT_ERROR(out_of_memory, "no descriptors for more", [&] {
    for (int count = 0; count < 40; ++count) desk.fork(root, {});
  }());
  EXPECT_GT(desk.broker.state().clients.size() * broker::kDescriptorsPerClient, 64U);
}

TEST(Waits, AFreeWakesOneOfThoseWhoWantTheSameAndTheNextOnlyIfThatGoes) {
  broker::Waits waits;
  const broker::Wait wait{{broker::Topic::Kind::room}, kNever, kMiB};
  for (std::uint64_t id = 1; id <= 100; ++id) waits.park({.id = id, .arrival = id}, wait);
  waits.park({.id = 101, .arrival = 101, .uid = 7}, wait);
  waits.wake(wait.topic);
  std::vector<std::uint64_t> served;
  while (const std::optional<broker::Call> call = waits.next_due(0)) {
    served.push_back(call->id);
    if (call->id != 1) waits.park(*call, wait);
  }
  EXPECT_EQ(served, (std::vector<std::uint64_t>{1, 2, 101}));
}

TEST(Reconfigure, ALowerCapacityKeepsWhatIsHeldAndAHigherOneServesThoseWhoWait) {
  Desk desk;
  const HoldId hold = desk.allocate(6 * kMiB);
  desk.broker.reconfigure(one_pool(4 * kMiB).pools, {}, kSecond, desk.now);
  desk.ask<wire::Opened>(wire::Open{hold});
  EXPECT_ERROR(out_of_memory, "capacity of 4 MiB", desk.allocate(1));
  const broker::RequestId waiting = desk.send(desk.alice, wire::Allocate{0, 4 * kMiB, kNever});
  EXPECT_TRUE(desk.waits(waiting));
  desk.broker.reconfigure(one_pool(10 * kMiB).pools, {}, kSecond, desk.now);
  EXPECT_TRUE(desk.granted(waiting));
}

TEST(Reconfigure, AFormerWriterLosesItsCacheAndIsNotElected) {
  Desk desk;
  const HoldId cached = desk.allocate(2 * kMiB);
  desk.let_go(desk.alice, cached);
  const broker::RequestId electing = desk.send(desk.alice, wire::Get{.name = "a", .elect = true});
  const broker::RequestId waiting = desk.send(desk.alice, wire::Get{.name = "a", .timeout = kNever, .elect = true});
  broker::Settings settings = one_pool(8 * kMiB);
  settings.pools[0].writers = {};
  desk.broker.reconfigure(settings.pools, {}, kSecond, desk.now);
  EXPECT_FALSE(desk.ledger(desk.alice).try_reuse(cached, 2 * kMiB));
  desk.send(desk.alice, wire::Cancel{electing});
  EXPECT_TRUE(contains(std::get<wire::Failure>(desk.result(waiting)).message, "may not write"));
}

}  // namespace
}  // namespace tensord::test
