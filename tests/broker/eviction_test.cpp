#include <gtest/gtest.h>

#include "broker/desk.hpp"
#include "support/expect.hpp"

namespace tensord::test {
namespace {

class Cache : public Desk {
 public:
  using Desk::Desk;

  // Puts a new buffer under the name, and lets go of it.
  void store(const std::string& name, std::uint64_t length, bool evictable = true, ClientId client = 0) {
    client = client != 0 ? client : alice;
    now += kSecond;
    const HoldId hold = allocate(length, client);
    ask<wire::Published>(wire::Put{.name = name, .value = {{hold}}, .evictable = evictable}, client);
    let_go(client, hold);
  }
  HoldId get(const std::string& name) {
    now += kSecond;
    return ask<wire::Found>(wire::Get{name}).grants.at(0).hold;
  }
  [[nodiscard]] std::string names() const {
    std::string all;
    for (const std::string& name : broker.state().sorted_names) all += name;
    return all;
  }
};

TEST(Eviction, TakesTheLeastRecentlyUsedAndOnlyWhatIsNeeded) {
  Cache cache;
  cache.store("k", 2 * kMiB, false);
  for (const char* name : {"a", "b", "c"}) cache.store(name, 2 * kMiB);
  cache.let_go(cache.alice, cache.get("a"));
  cache.store("d", 2 * kMiB);
  EXPECT_EQ(cache.names(), "acdk");
  cache.store("e", 4 * kMiB);
  EXPECT_EQ(cache.names(), "dek");
}

TEST(Eviction, PassesOverWhatIsHeldAndTakesItOnceItIsReleased) {
  Cache cache;
  cache.store("a", 4 * kMiB);
  const HoldId held = cache.get("a");
  cache.store("b", 4 * kMiB);
  cache.store("c", 4 * kMiB, false);
  EXPECT_EQ(cache.names(), "ac");
  const broker::RequestId waiting = cache.send(cache.alice, wire::Allocate{0, 4 * kMiB, kNever});
  EXPECT_TRUE(cache.waits(waiting));
  cache.let_go(cache.alice, held);
  cache.broker.advance(cache.now = cache.broker.next_deadline());
  EXPECT_TRUE(cache.granted(waiting));
  EXPECT_EQ(cache.names(), "c");
}

TEST(Eviction, TakesNothingIfThatWouldNotBeEnough) {
  Cache cache;
  cache.store("k", 4 * kMiB, false);
  for (const char* name : {"a", "b"}) cache.store(name, 2 * kMiB);
  EXPECT_ERROR(out_of_memory, "it is full", cache.allocate(6 * kMiB));
  EXPECT_EQ(cache.names(), "abk");
}

TEST(Eviction, TakesAllNamesOfABufferOrNone) {
  Cache cache;
  for (const bool both : {false, true}) {
    const HoldId hold = cache.allocate(4 * kMiB);
    cache.ask<wire::Published>(wire::Put{.name = both ? "c" : "a", .value = {{hold}}, .evictable = true});
    cache.ask<wire::Published>(wire::Put{.name = both ? "d" : "b", .value = {{hold}}, .evictable = both});
    cache.let_go(cache.alice, hold);
  }
  cache.allocate(4 * kMiB);
  EXPECT_EQ(cache.names(), "ab");
}

TEST(Eviction, MergesSmallNeighboursIntoAGap) {
  Cache cache(one_pool(2 * kMiB));
  cache.store("k", kMiB, false);
  for (const char* name : {"a", "b", "c", "d"}) cache.store(name, 256 * kKiB);
  cache.allocate(700 * kKiB);
  EXPECT_EQ(cache.names(), "dk");
}

TEST(Eviction, ForAQuotaTakesOnlyTheUsersOwn) {
  Cache cache(one_pool(16 * kMiB, 4 * kMiB));
  cache.store("o", 2 * kMiB, true, cache.add_client({.uid = 1002}));
  for (const char* name : {"a", "b", "c"}) cache.store(name, 2 * kMiB);
  EXPECT_EQ(cache.names(), "bco");
}

TEST(Eviction, AnswersARefusalOfTheSystem) {
  Cache cache;
  cache.store("a", 2 * kMiB);
  const broker::RequestId request = cache.send(cache.alice, wire::Allocate{0, 2 * kMiB});
  cache.broker.output() = {};
  cache.broker.segment_failed(cache.broker.state().last_id, {static_cast<std::uint32_t>(Code::out_of_memory), "no"},
                              cache.now);
  EXPECT_TRUE(cache.granted(request));
  EXPECT_EQ(cache.names(), "");
}

TEST(Eviction, ForALargeValueEmptiesOneSlabAndSparesTheOthers) {
  constexpr int kValues = 1024;
  Cache cache(one_pool(64 * kMiB));
  for (int number = 0; number < kValues; ++number) cache.store(cat(number), 64 * kKiB);
  ASSERT_EQ(cache.broker.state().names.size(), kValues);
  // In this order every slab has one of the most recently used.
  for (int turn = 0; turn < kValues; ++turn) cache.let_go(cache.alice, cache.get(cat(turn % 32 * 32 + turn / 32)));
  cache.allocate(2 * kMiB);
  // The slab's 32, and the 32 oldest, one of which is in it.
  EXPECT_EQ(cache.broker.state().names.size(), kValues - 63);
}

TEST(Eviction, ForAQuotaSparesAnotherUsersNameOfTheUsersBuffer) {
  Cache cache(one_pool(16 * kMiB, 4 * kMiB));
  const ClientId bob = cache.add_client({.uid = 1002});
  const std::string ticket(32, 't');
  const HoldId made = cache.allocate(2 * kMiB);
  cache.ask<wire::Done>(wire::Share{ticket, {{made}}, kNever, 1});
  cache.let_go(cache.alice, made);
  const HoldId claimed = cache.ask<wire::Found>(wire::Claim{ticket}, bob).grants.at(0).hold;
  cache.ask<wire::Published>(wire::Put{.name = "o", .value = {{claimed}}, .evictable = true}, bob);
  cache.let_go(bob, claimed);
  for (const char* name : {"a", "b"}) cache.store(name, 2 * kMiB);
  EXPECT_EQ(cache.names(), "bo");
}

TEST(Eviction, ForTheLimitOnNamesTakesTheUsersOldestAndNoneForAPutThatFails) {
  broker::Settings settings = one_pool(8 * kMiB);
  settings.limits.names = 3;
  Cache cache(settings);
  cache.store("o", 1, true, cache.add_client({.uid = 1002}));
  cache.store("k", 1, false);
  for (const char* name : {"a", "b", "c", "c"}) cache.store(name, 1);
  EXPECT_EQ(cache.names(), "bcko");

  const HoldId frozen = cache.get("k");
  EXPECT_ERROR(permission_denied, "read-only", cache.ask<wire::Published>(wire::Put{"d", {{frozen}}, true}));
  EXPECT_EQ(cache.names(), "bcko");
  for (const char* name : {"b", "c"}) cache.get(name);
  EXPECT_ERROR(out_of_memory, "limit of 3 names", cache.store("d", 1));
  EXPECT_EQ(cache.names(), "bcko");
}

TEST(Eviction, ForTheDaemonsMemoryServesNamesAndTickets) {
  const std::uint64_t each = broker::stored_size(broker::StoredValue{{{}}}, 1);
  broker::Settings settings = one_pool(8 * kMiB);
  settings.limits.stored_bytes = 3 * each;
  Cache cache(settings);
  for (const char* name : {"a", "b", "c", "d", "e"}) cache.store(name, 1);
  EXPECT_EQ(cache.names(), "cde");
  cache.ask<wire::Done>(wire::Share{std::string(16, 't'), {{cache.allocate(1)}}, kNever, 1});
  EXPECT_EQ(cache.names(), "e");
}

broker::Settings with_descriptors(std::uint64_t of_daemon, std::uint64_t of_user) {
  broker::Settings settings = one_pool(kGiB);
  settings.descriptors = of_daemon;
  settings.limits.descriptors = of_user;
  return settings;
}

TEST(Eviction, ForAUsersDescriptorsTakesOnlyItsOwnLargeValues) {
  Cache cache(with_descriptors(100, broker::kDescriptorsPerClient + 5));
  cache.store("o", 2 * kMiB, true, cache.add_client({.uid = 1002}));
  cache.store("s", 100);
  for (const char* name : {"a", "b", "c", "d", "e", "f"}) cache.store(name, 2 * kMiB);
  EXPECT_EQ(cache.names(), "bcdefos");
  cache.broker.admit_connection({.uid = 1001}, 1, 2, cache.now);
  cache.add_client({.uid = 1001});
  EXPECT_EQ(cache.names(), "efos");
  EXPECT_ERROR(out_of_memory, "limit of 8 descriptors", cache.add_client({.uid = 1001}));
  EXPECT_EQ(cache.names(), "efos");
  cache.ask<wire::Joined>(wire::Join{"frames"});
  EXPECT_EQ(cache.names(), "os");
}

TEST(Eviction, ForTheDaemonsDescriptorsTakesOneSegmentForEach) {
  Cache cache(with_descriptors(broker::kDescriptorsPerClient + 5, 100));
  for (const char* name : {"a", "b", "c", "d", "e"}) cache.store(name, 2 * kMiB);
  cache.store("f", 64 * kMiB);
  EXPECT_EQ(cache.names(), "bcdef");
  cache.broker.admit_connection({.uid = 1002}, 0, 1, cache.now);
  cache.add_client({.uid = 1002});
  EXPECT_EQ(cache.names(), "ef");
  EXPECT_EQ(cache.broker.state().segments.size(), 2);
}

TEST(FullDaemon, StillTakesAnOperator) {
  Cache cache(with_descriptors(broker::kDescriptorsPerClient + 2, 100));
  for (const char* name : {"a", "b"}) cache.store(name, 2 * kMiB, false);
  EXPECT_ERROR(out_of_memory, "no descriptors", cache.add_client({.uid = 1002}));
  cache.ask<wire::Done>(wire::Remove{"a"}, cache.add_client({.uid = 0}));
  EXPECT_EQ(cache.names(), "b");
}

TEST(FullPool, SumsUpThousandsOfNames) {
  Cache cache(one_pool(20 * kMiB));
  for (int number = 0; number < 5120; ++number) cache.store(cat(number), 4 * kKiB, false);
  EXPECT_ERROR(out_of_memory, "It is held by many names or tickets (20 MiB). ", cache.allocate(1));
}

TEST(TimeToLive, EndsTheNameAndNotItsHoldsAndEachPutSetsItAnew) {
  Cache cache;
  const wire::Value value{{cache.allocate(1)}};
  for (const char* name : {"a", "b"})
    cache.ask<wire::Published>(wire::Put{.name = name, .value = value, .ttl = kSecond});
  cache.put("b", value);
  EXPECT_EQ(cache.broker.next_deadline(), cache.now + kSecond);
  cache.broker.advance(cache.now + kSecond - 1);
  EXPECT_EQ(cache.names(), "ab");
  cache.broker.advance(cache.now += kSecond);
  EXPECT_EQ(cache.names(), "b");
  cache.ask<wire::Opened>(wire::Open{value.holds[0]});
}

}  // namespace
}  // namespace tensord::test
