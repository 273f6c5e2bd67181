#include "wire/limits.hpp"

#include <gtest/gtest.h>

#include "broker/desk.hpp"
#include "support/expect.hpp"

namespace tensord::test {
namespace {

TEST(Limits, SparesStopAtTheQuotaAndAreUndoneByACancel) {
  Desk desk(one_pool(8 * kMiB, 5 * kKiB));
  const broker::RequestId request = desk.send(desk.alice, wire::Allocate{.length = kKiB, .spares = UINT32_MAX});
  const auto grants = std::get<wire::Grants>(desk.result(request)).grants;
  ASSERT_EQ(grants.size(), 5U);
  for (std::size_t index = 0; index < grants.size(); ++index) EXPECT_EQ(grants[index].offset, index * kKiB);
  EXPECT_EQ(desk.ask<wire::Pools>(wire::ListPools{}).pools.at(0).used_bytes, kKiB);
  desk.send(desk.alice, wire::Cancel{request});
  EXPECT_EQ(desk.broker.state().buffers.size(), 0U);
}

TEST(Limits, SparesAreFewAndTakeNoNewMemory) {
  Desk desk;
  EXPECT_EQ(desk.ask<wire::Grants>(wire::Allocate{.length = 1, .spares = UINT32_MAX}).grants.size(), 32U);
  EXPECT_EQ(desk.ask<wire::Grants>(wire::Allocate{.length = 2 * kMiB, .spares = 2}).grants.size(), 1U);
  EXPECT_EQ(desk.broker.state().pools[0].reserved, 4 * kMiB);
}

TEST(Limits, APoolGivesExactlyItsCapacity) {
  Desk desk;
  EXPECT_ERROR(out_of_memory, "8388609 bytes can never fit in pool 'main', whose capacity is 8 MiB",
               desk.allocate(8 * kMiB + 1));
  desk.allocate(8 * kMiB);
  EXPECT_ERROR(out_of_memory, "it is full at its capacity of 8 MiB", desk.allocate(0));
}

TEST(Limits, LengthsThatWouldOverflowCanNeverFitEvenInTheLargestPool) {
  Desk desk(one_pool(kMaxBytes));
  for (const std::uint64_t length : {kMaxBytes + 1, std::uint64_t{1} << 63, UINT64_MAX - 4096, UINT64_MAX}) {
    desk.send(desk.alice, wire::Allocate{0, length});
    ASSERT_EQ(desk.broker.state().segments.size(), 0) << length;
    EXPECT_ERROR(out_of_memory, "can never fit", desk.allocate(length));
  }
  desk.allocate(kMaxBytes);
}

TEST(Limits, AQuotaIsPerUserAndTakesBackCachesBeforeItRefuses) {
  Desk desk(one_pool(16 * kMiB, 2 * kMiB));
  const ClientId same_user = desk.add_client({.uid = 1001});
  EXPECT_ERROR(out_of_memory, "whose quota is 2 MiB", desk.allocate(2 * kMiB + 1));
  const HoldId hold = desk.allocate(2 * kMiB);
  desk.allocate(2 * kMiB, desk.add_client({.uid = 1002}));
  ASSERT_TRUE(desk.ledger(desk.alice).try_cache(hold));
  desk.allocate(2 * kMiB, same_user);
  EXPECT_FALSE(desk.ledger(desk.alice).try_reuse(hold, 1));
  EXPECT_ERROR(out_of_memory, "user 1001 has reached its quota of 2 MiB", desk.allocate(1));
}

TEST(Limits, APoolNumberMustExist) {
  Desk desk;
  EXPECT_ERROR(not_found, "no pool number 1", desk.allocate(1, 0, 1));
  EXPECT_ERROR(not_found, "no pool number 4294967295", desk.allocate(1, 0, UINT32_MAX));
}

TEST(Limits, NamesAndValuesAreTakenUpToTheirStatedSizes) {
  Desk desk;
  const HoldId hold = desk.allocate(1);
  EXPECT_EQ(desk.put(std::string(1024, 'n'), {{hold}}), 1);
  EXPECT_ERROR(invalid_argument, "at most 1024 bytes", desk.put(std::string(1025, 'n'), {{hold}}));
  EXPECT_ERROR(invalid_argument, "cannot be empty", desk.put("", {{hold}}));

  const std::string index(32 * kKiB, 'i');
  const std::string notes(512 * kKiB, 'a');
  EXPECT_EQ(desk.put("n", {{hold}, {.index = index, .annotations = notes}}), 2);
  EXPECT_ERROR(invalid_argument, "at most 32 KiB", desk.put("n", {{hold}, {.index = index + "i"}}));
  EXPECT_ERROR(invalid_argument, "at most 512 KiB", desk.put("n", {{hold}, {.annotations = notes + "a"}}));
  EXPECT_ERROR(invalid_argument, "buffers, not 0", desk.put("n", {}));
  EXPECT_ERROR(invalid_argument, "buffers, not 262146", desk.put("n", {std::vector(wire::kMaxParts + 1, hold)}));
  EXPECT_ERROR(invalid_argument, "has no hold", desk.put("n", {{UINT64_MAX}}));
  EXPECT_EQ(desk.ask<wire::Found>(wire::Get{"n"}).revision, 2);
}

// In quadratic time this would not end within the test's limit.
TEST(Limits, ALongValueOfOneMuchHeldBufferIsAnswered) {
  Desk desk;
  const HoldId hold = desk.allocate(1);
  desk.ask<wire::Published>(wire::Put{"shared", {std::vector(20000, hold)}, true});
  desk.ask<wire::Found>(wire::Get{"shared"}, desk.add_client({.uid = 1002}));
  const wire::Put put{"frozen", {std::vector(wire::kMaxParts, hold)}};
  EXPECT_EQ(desk.ask<wire::WritableElsewhere>(put).parts.size(), wire::kMaxParts);
}

TEST(Limits, TicketsAndSecretsHaveTheirStatedLengths) {
  Desk desk;
  const wire::Value value{{desk.allocate(1)}};
  const auto share = [&](std::size_t length, Nanos ttl, std::uint32_t claims) {
    return desk.ask<wire::Done>(wire::Share{std::string(length, 't'), value, ttl, claims});
  };
  share(16, 1, 1);
  share(128, UINT64_MAX, UINT32_MAX);
  for (const std::size_t length : {15, 16, 129}) EXPECT_ERROR(invalid_argument, "16 to 128", share(length, 1, 1));
  EXPECT_ERROR(invalid_argument, "above 0", share(17, 0, 1));
  EXPECT_ERROR(invalid_argument, "above 0", share(17, 1, 0));
  desk.now += 1;
  EXPECT_ERROR(not_found, "has expired", desk.ask<wire::Found>(wire::Claim{std::string(16, 't')}));
  desk.now = kNever - 1;
  desk.ask<wire::Found>(wire::Claim{std::string(128, 't')});

  const auto add = [&](std::size_t length) {
    return desk.broker.add_client({}, std::string(length, 's'), desk.ledger(desk.alice), desk.now);
  };
  add(16);
  add(64);
  for (const std::size_t length : {15, 16, 65}) EXPECT_ERROR(invalid_argument, "16 to 64", add(length));
}

TEST(Limits, WaitsAndElectionsAreCountedPerUser) {
  broker::Settings settings = one_pool(8 * kMiB);
  settings.limits.waits = 2;
  Desk desk(settings);
  const wire::Get wait{.name = "missing", .timeout = kNever};
  for (const char* name : {"a", "b"}) {
    EXPECT_TRUE(desk.waits(desk.send(desk.alice, wait)));
    desk.ask<wire::Elected>(wire::Get{.name = name, .elect = true});
  }
  EXPECT_ERROR(out_of_memory, "limit of 2 calls waiting", desk.ask<wire::Found>(wait));
  EXPECT_ERROR(out_of_memory, "limit of 2 names being made",
               desk.ask<wire::Elected>(wire::Get{.name = "c", .elect = true}));
  EXPECT_ERROR(out_of_memory, "limits.waits", desk.ask<wire::Found>(wait, desk.add_client({.uid = 1001})));
  EXPECT_TRUE(desk.waits(desk.send(desk.add_client({}), wait)));
}

TEST(Limits, AUsersNamesTakeBoundedMemory) {
  broker::Settings settings = one_pool(8 * kMiB);
  settings.limits.stored_bytes = 2 * broker::stored_size({.parts = {{}}}, 1);
  Desk desk(settings);
  const wire::Value value{{desk.allocate(1)}};
  desk.put("a", value);
  EXPECT_ERROR(out_of_memory, "of the daemon's memory", desk.put("bb", value));
  desk.put("b", value);
  desk.ask<wire::Done>(wire::Remove{"a"});
  desk.put("c", value);
}

TEST(Limits, TheLatest256RepliesAreGivenAgain) {
  Desk desk;
  const wire::Put put{"n", {{desk.allocate(1)}}};
  const broker::RequestId first = desk.send(desk.alice, put);
  const auto retry = [&] {
    desk.broker.handle(desk.alice, {.id = first, .call = put}, desk.now);
    return std::get<wire::Published>(desk.result(first)).revision;
  };
  for (int more = 0; more < 255; ++more) desk.call(put);
  EXPECT_EQ(retry(), 1);
  desk.call(put);
  EXPECT_EQ(desk.broker.state().clients.at(desk.alice).answers.size(), 256);
}

TEST(Limits, NamesComeInPagesThatLeaveNoneOut) {
  Desk desk;
  const wire::Value value{{desk.allocate(1)}};
  for (int number = 1000; number < 1513; ++number) desk.put(cat("p/", number), value);
  desk.put("q", value);
  const auto first = desk.ask<wire::Names>(wire::ListNames{"p/"});
  EXPECT_EQ(first.names.size(), 512);
  const auto second = desk.ask<wire::Names>(wire::ListNames{"p/", first.next});
  ASSERT_EQ(second.names.size(), 1);
  EXPECT_EQ(second.names[0].name, "p/1512");
  EXPECT_EQ(second.next, "");
}

TEST(FullPool, NamesItsLargestHoldersButNotOtherUsersProcesses) {
  Desk desk(one_pool(16 * kMiB));
  const HoldId weights = desk.allocate(6 * kMiB);
  desk.put("model\x1b", {{weights}});
  const HoldId shared = desk.allocate(2 * kMiB);
  desk.ask<wire::Done>(wire::Share{desk.new_secret(), {{shared}}, kSecond, 1});
  desk.call(wire::Release{{weights, shared}});
  desk.allocate(3 * kMiB);
  desk.allocate(5 * kMiB, desk.add_client({.uid = 1002, .pid = 22, .command = "bob"}));

  EXPECT_EQ(std::get<wire::Failure>(desk.call(wire::Allocate{0, kKiB})).message,
            "pool 'main' has no room for 1 KiB: it is full at its capacity of 16 MiB. It is held by name "
            "'model\\x1b' (6 MiB), pid 22 'bob' of user 1002 (5 MiB), pid 11 'alice' of user 1001 (3 MiB), unclaimed "
            "tickets (2 MiB). Release or remove something, raise the limit, or give a timeout to wait for room");
}

TEST(FullPool, AWaiterThatLostANewSlabToAnotherHearsOfItsRelease) {
  broker::Settings settings = one_pool(kMiB);
  settings.pools[0].traits.reusable_after_writer_death = false;
  Desk desk(settings);
  desk.allocate(kMiB);
  const ClientId bob = desk.add_client({.uid = 1002});
  const auto winner = desk.send(bob, wire::Allocate{0, kMiB, kNever});
  const auto loser = desk.send(desk.add_client({.uid = 1003}), wire::Allocate{0, kMiB, kNever});
  desk.kill(desk.alice);
  ASSERT_TRUE(desk.granted(winner) && desk.waits(loser));
  desk.let_go(bob, std::get<wire::Grant>(desk.result(winner)).hold);
  EXPECT_TRUE(desk.granted(loser));
}

TEST(FullPool, AWaiterIsNotGivenAnOldRefusalOfTheSystem) {
  Desk desk(one_pool(16 * kMiB, 2 * kMiB));
  const auto waiter = desk.send(desk.alice, wire::Allocate{0, 2 * kMiB, kNever});
  const broker::SegmentId doomed = desk.broker.state().segments.begin()->first;
  desk.broker.output() = {};
  const HoldId quota = desk.allocate(kMiB + 1);
  desk.broker.segment_failed(doomed, {static_cast<std::uint32_t>(Code::system), "a passing fault"}, desk.now);
  ASSERT_TRUE(desk.waits(waiter));
  desk.let_go(desk.alice, quota);
  EXPECT_TRUE(desk.granted(waiter));
}

TEST(FullPool, AWaiterForDescriptorsGetsThoseThatAnotherPoolCachesLater) {
  broker::Settings settings = one_pool(8 * kMiB);
  settings.pools.push_back(settings.pools[0]);
  settings.descriptors = 2 * broker::kDescriptorsPerClient + 1;
  Desk desk(settings);
  const ClientId bob = desk.add_client({.uid = 1002});
  EXPECT_ERROR(out_of_memory, "no descriptors for more than its 2 clients", desk.add_client({.uid = 1003}));
  const HoldId first = desk.allocate(1, bob, 1);
  EXPECT_ERROR(out_of_memory, "out of descriptors", desk.allocate(1));

  const auto waiter = desk.send(desk.alice, wire::Allocate{0, 1, kNever});
  const HoldId second = desk.allocate(1, bob, 1);
  desk.let_go(bob, first);
  desk.let_go(bob, second);
  desk.broker.advance(desk.now += kSecond);
  EXPECT_TRUE(desk.granted(waiter));
}

}  // namespace
}  // namespace tensord::test
