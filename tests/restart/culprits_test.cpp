// What has crashed the daemon twice is refused, and nothing else suffers. faulty_daemon/handler_faults.cpp has the
// bugs.

#include <sys/prctl.h>

#include <atomic>
#include <thread>

#include "daemon/raw_client.hpp"
#include "support/tensors.hpp"

namespace tensord::test {
namespace {

constexpr const char* kRefusal = "has crashed the daemon twice";

class Culprit : public testing::Test {
 protected:
  explicit Culprit(const char* watchdog = "--watchdog=0")
      : daemon(pool_config("64MiB", "huge_pages = false"), write_no_core_files, {watchdog}, program("faulty_daemon")) {
    bystander.put("name", filled(bystander, 2 * kMiB, 'n'));
  }

  void expect_nothing_lost_after(std::size_t deaths) {
    daemon.allow_deaths(deaths);
    EXPECT_TRUE(is_filled(daemon.connect().get("name").tensor(), 'n'));
    EXPECT_EQ(held.ref_count(), 1U);
    EXPECT_TRUE(is_filled(held, 'h'));
    EXPECT_EQ(daemon.deaths(), deaths) << daemon.log();
  }

  Daemon daemon;
  Client bystander = daemon.connect();
  Client client = daemon.connect();
  Tensor held = filled(client, 100, 'h');
};

class CulpritThatHangs : public Culprit {
 protected:
  CulpritThatHangs() : Culprit(kSanitized ? "--watchdog=3s" : "--watchdog=1s") {}
};

TEST_F(Culprit, IsRefusedAfterTwoCrashesOfAnyKind) {
  EXPECT_ERROR(system, kRefusal, client.get("fault/abort"));
  EXPECT_ERROR(system, kRefusal, client.get("fault/segv", {.timeout = kPatient}));
  EXPECT_ERROR(system, kRefusal, client.put("fault/throw", filled(client, 1, 'p')));
  expect_nothing_lost_after(6);
  EXPECT_EQ(client.names(), std::vector<std::string>{"name"});
}

TEST_F(Culprit, DoesNoMoreHarmWhenProgramsTryAgain) {
  for (int attempt = 1; attempt <= 3; ++attempt) {
    const Client another = daemon.connect();
    EXPECT_ERROR(system, kRefusal, another.get("fault/abort", {.timeout = Seconds(60 + attempt)}));
    EXPECT_ERROR(not_found, "", another.get("harmless"));
  }
  expect_nothing_lost_after(2);
}

TEST_F(Culprit, IsRefusedAfterFourKills) {
  EXPECT_ERROR(system, kRefusal, client.get("fault/kill"));
  expect_nothing_lost_after(4);
}

TEST_F(CulpritThatHangs, IsRefusedAfterTwoWatchdogTimeouts) {
  EXPECT_ERROR(system, kRefusal, client.get("fault/hang"));
  expect_nothing_lost_after(2);
}

TEST_F(Culprit, IsTheCallThatWaitedAndNotTheOneThatWokeIt) {
  std::atomic<bool> refused = false;
  const std::jthread waiter([&] {
    EXPECT_ERROR(system, kRefusal, client.get("fault/woken", {.timeout = kPatient, .newer_than = 1ULL << 60}));
    refused = true;
  });
  EXPECT_TRUE(eventually([&] {
    bystander.put("fault/woken", filled(bystander, 1, 'w'));
    return refused.load();
  }));
  expect_nothing_lost_after(2);
}

TEST_F(Culprit, OnALifelineIsDroppedAndWhatFollowsItIsNot) {
  RawClient raw(daemon);
  const std::uint64_t before = bystander.pools().at(0).buffers;
  std::string notices;
  std::uint64_t number = 0;
  for (const wire::Call& call :
       {wire::Call(wire::Resign{"fault/resign"}), wire::Call(wire::Resign{"fault/resign with an error"}),
        wire::Call(wire::Release{{raw.allocate(1).hold}})}) {
    notices += wire::kOneWayMark;
    wire::append_frame(wire::Request{.id = ++number, .call = call}, notices);
  }
  ASSERT_TRUE(wire::send_all(raw.lifeline.get(), notices));
  EXPECT_TRUE(eventually([&] { return bystander.pools().at(0).buffers == before; }));
  expect_nothing_lost_after(4);
}

TEST_F(Culprit, ThatIsAGreetingKeepsOnlyItsProcessOut) {
  held.close();
  Process newcomer([&](const Line&) {
    ::prctl(PR_SET_NAME, "fault/hello");
    EXPECT_ERROR(system, kRefusal, daemon.connect());
  });
  EXPECT_EQ(newcomer.wait(), 0);
  held = filled(client, 100, 'h');
  expect_nothing_lost_after(2);
}

TEST_F(Culprit, ThatIsAClientsEndIsLeftUndone) {
  RawClient(daemon).ask<wire::Elected>(wire::Get{.name = "fault/departure", .elect = true});
  EXPECT_TRUE(eventually([&] { return static_cast<bool>(contains(daemon.log(), "keeps its holds")); }));
  expect_nothing_lost_after(2);
}

TEST_F(Culprit, OnAWorkerIsRefusedAndOtherSizesAreNot) {
  EXPECT_ERROR(system, kRefusal, allocate(client, 7 * kMiB));
  EXPECT_TRUE(is_filled(filled(client, 9 * kMiB, 'x'), 'x'));
  expect_nothing_lost_after(2);
}

}  // namespace
}  // namespace tensord::test
