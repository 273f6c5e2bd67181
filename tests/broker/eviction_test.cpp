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
