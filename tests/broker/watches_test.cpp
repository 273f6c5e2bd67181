// What a watch costs the daemon, and what it is told. random_test.cpp checks that it ends up at the true state.

#include <gtest/gtest.h>

#include "broker/desk.hpp"
#include "support/expect.hpp"

namespace tensord::test {
namespace {

using Changes = std::vector<wire::NameChange>;

class WatchDesk : public Desk {
 public:
  using Desk::Desk;

  // Returns the request that asks for its first changes.
  wire::Watch begin(const std::string& prefix = "") {
    const std::uint64_t number = ++last_watch_;
    return {number, ask<wire::NameChanges>(wire::Watch{number, 0, prefix}, watcher).position};
  }
  // All that have come. A watch that is lost has a position of 0 afterwards.
  Changes drain(wire::Watch& watch) {
    Changes all;
    for (bool more = true; more;) {
      const auto reply = ask<wire::NameChanges>(watch, watcher);
      all.insert(all.end(), reply.changes.begin(), reply.changes.end());
      watch.position = reply.position;
      more = reply.more;
    }
    return all;
  }
  broker::RequestId await(wire::Watch watch) {
    watch.timeout = kNever;
    return send(watcher, watch);
  }

  const ClientId watcher = add_client({.uid = 1002});
  const wire::Value value{{allocate(1)}};

 private:
  std::uint64_t last_watch_ = 0;
};

TEST(Watches, HearOfEachNameOnceAndOnlyUnderTheirPrefix) {
  WatchDesk desk;
  wire::Watch watch = desk.begin("a/");
  const auto waiting = desk.await(watch);
  for (const char* name : {"a", "b/1"}) desk.put(name, desk.value);
  EXPECT_TRUE(desk.waits(waiting));
  for (const char* name : {"a/1", "a/2", "a/1"}) desk.put(name, desk.value);
  EXPECT_EQ(std::get<wire::NameChanges>(desk.result(waiting)).changes, (Changes{{"a/1", 3}}));
  // As if that reply had been lost.
  EXPECT_EQ(desk.drain(watch), (Changes{{"a/2", 4}, {"a/1", 5}}));
  EXPECT_EQ(desk.drain(watch), Changes());
}

TEST(Watches, ThatFallFarBehindAreLostAndTheOthersAreNot) {
  WatchDesk desk;
  wire::Watch stopped = desk.begin();
  wire::Watch quick = desk.begin();
  wire::Watch quiet = desk.begin("quiet");
  desk.put("quiet", desk.value);
  const std::string stem(1000, 'n');
  const std::size_t count = broker::Watches::kMostBytesOfUser / stem.size();
  std::size_t heard = 0;
  for (std::size_t number = 1; number <= count; ++number) {
    desk.put(cat(stem, number), desk.value);
    if (number % 1000 == 0 || number == count) heard += desk.drain(quick).size();
  }
  EXPECT_EQ(heard, count + 1);
  EXPECT_EQ(desk.drain(quiet), (Changes{{"quiet", 1}}));
  EXPECT_TRUE(desk.drain(stopped).empty() && stopped.position == 0);
}

TEST(Watches, ThatOneBatchWakesAreServedOverSeveralEvents) {
  WatchDesk desk;
  std::vector<broker::RequestId> requests(20);
  for (broker::RequestId& request : requests) request = desk.await(desk.begin());
  wire::PutMany batch;
  for (int name = 0; name < 256; ++name) batch.puts.push_back({cat(name), desk.value});
  desk.ask<wire::Revisions>(batch);
  const auto waiting = [&] {
    return std::ranges::count_if(requests, [&](auto request) { return desk.waits(request); });
  };
  for (const int left : {12, 4, 0}) {
    EXPECT_EQ(waiting(), left);
    desk.broker.advance(++desk.now);
  }
}

TEST(Watches, NeverHearOfANameThatTheyMayNotReadAndAreLostWhenRightsChange) {
  broker::Settings settings = one_pool(8 * kMiB);
  settings.pools.push_back({.name = "secret", .capacity = 8 * kMiB, .writers = {.uids = {1001}}});
  WatchDesk desk(settings);
  const wire::Value secret{{desk.allocate(1, desk.alice, 1)}};
  desk.put("moved", desk.value);
  wire::Watch watch = desk.begin();
  desk.put("hidden", secret);
  desk.put("mixed", {{desk.value.holds[0], secret.holds[0]}});
  desk.ask<wire::Done>(wire::Remove{"hidden"});
  desk.put("moved", secret);
  EXPECT_EQ(desk.drain(watch), (Changes{{"moved", 0}}));

  const auto waiting = desk.await(watch);
  settings.pools[1].readers.everyone = true;
  desk.broker.reconfigure(settings.pools, settings.limits, settings.linger, desk.now);
  EXPECT_EQ(desk.result(waiting), wire::Result(wire::NameChanges{}));
}

TEST(Watches, CountAgainstALimitUntilTheyOrTheirClientsEnd) {
  broker::Settings settings = one_pool(8 * kMiB);
  settings.limits.waits = 2;
  WatchDesk desk(settings);
  const ClientId sibling = desk.add_client({.uid = 1002});
  desk.ask<wire::NameChanges>(wire::Watch{1}, sibling);
  const wire::Watch watch = desk.begin();
  EXPECT_ERROR(out_of_memory, "limit of 2 watches", desk.begin());

  const auto waiting = desk.await(watch);
  desk.send(desk.watcher, wire::Unwatch{watch.watch});
  EXPECT_EQ(desk.result(waiting), wire::Result(wire::NameChanges{}));
  desk.kill(sibling);
  for (int count = 0; count < 2; ++count) EXPECT_NE(desk.begin().position, 0U);
}

}  // namespace
}  // namespace tensord::test
