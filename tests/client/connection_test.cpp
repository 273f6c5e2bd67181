// Finding the daemon, losing it, closing, threads, and what needs no daemon at all.

#include <unistd.h>

#include <csignal>
#include <set>
#include <thread>

#include "base/at_exit.hpp"
#include "support/sockets.hpp"
#include "support/tensors.hpp"
#include "wire/socket_path.hpp"

namespace tensord::test {
namespace {

TEST(Connect, ExplicitSocketWithoutADaemonIsAnErrorAndStartsNothing) {
  const TempDir folder;
  EXPECT_ERROR(unavailable, folder / "none", connect({.socket = folder / "none"}));
  EXPECT_ERROR(unavailable, "start one", connect({.socket = folder / "none", .timeout = kBrief}));
  EXPECT_TRUE(std::filesystem::is_empty(folder.path()));
  EXPECT_ERROR(unavailable, std::getenv("TENSORD_SOCKET"), connect());
}

TEST(Connect, WaitsForADaemonToAppear) {
  Daemon daemon;
  daemon.kill();
  Process waiter([&](const Line& parent) {
    parent.send();
    parent.send(cat(connect({.socket = daemon.socket(), .timeout = kForever}).status().pid));
  });
  waiter.receive();
  daemon.start();
  EXPECT_EQ(waiter.receive(), cat(daemon.process().pid()));
}

TEST(Connect, TensorWithoutAClientUsesTheDaemonInTheEnvironment) {
  const Daemon daemon;
  Process sender([&](const Line& parent) {
    ::setenv("TENSORD_SOCKET", daemon.socket().c_str(), 1);
    parent.send(count_up(empty({2}, DType::int32), 7).share());
  });
  EXPECT_EQ(ints(daemon.connect().claim(sender.receive()).tensor()), (Ints{7, 8}));
}

TEST(Connect, RacingClientsStartOneDaemonThatOutlivesThem) {
  if (std::filesystem::exists(wire::kSystemSocket)) GTEST_SKIP() << "the system's daemon would be found first";
  const TempDir runtime;
  const std::string socket = runtime / "tensord/tensord.sock";
  const AtExit stop_daemon([&] {
    if (!std::filesystem::exists(socket)) return;
    ::kill(connect({.socket = socket}).status().pid, SIGTERM);
    EXPECT_TRUE(eventually([&] { return !std::filesystem::exists(socket); }));
  });
  std::vector<Process> racers;
  racers.reserve(6);
  for (int racer = 0; racer < 6; ++racer) {
    racers.emplace_back([&](const Line& parent) {
      ::setenv("XDG_RUNTIME_DIR", runtime.path().c_str(), 1);
      ::unsetenv("TENSORD_SOCKET");
      parent.receive();
      const Client client = connect();
      client.put(cat(racer), filled(client, 10, 'r'));
      parent.send(cat(client.status().pid, " at ", client.status().socket));
    });
  }
  for (const Process& racer : racers) racer.send();
  std::set<std::string> found;
  for (Process& racer : racers) {
    found.insert(racer.receive());
    EXPECT_EQ(racer.wait(), 0);
  }
  const Client client = connect({.socket = socket});
  EXPECT_EQ(found, std::set{cat(client.status().pid, " at ", socket)});
  EXPECT_EQ(client.names().size(), 6U);
}

class Connection : public testing::Test {
 protected:
  Daemon daemon{pool_config("64MiB")};
  Client client = daemon.connect();
};
using Close = Connection;
using Threads = Connection;

TEST_F(Connection, TensorsSurviveAKilledDaemonAndTheClientFindsTheNextOne) {
  client.put("model", filled(client, 2 * kMiB, 'm'));
  const Tensor model = client.get("model").tensor();
  const Tensor own = filled(client, 100, 'o');
  {
    const std::jthread waiter([&] { EXPECT_ERROR(unavailable, "has gone", client.get("x", {.timeout = kForever})); });
    EXPECT_TRUE(comes_to_wait(client, 1));
    daemon.kill();
  }
  EXPECT_TRUE(is_filled(model, 'm'));
  EXPECT_EQ(model.read().raw_data(), model.raw_data());
  EXPECT_TRUE(is_filled(model.clone(), 'm'));
  own.write().close();
  EXPECT_EQ(own.version(), 1U);
  EXPECT_ERROR(unavailable, daemon.socket(), client.get("model"));
  EXPECT_ERROR(unavailable, daemon.socket(), allocate(client, 100));

  daemon.start();
  client.put("again", model);
  EXPECT_TRUE(is_filled(daemon.connect().get("again").tensor(), 'm'));
  EXPECT_TRUE(is_filled(client.claim(own.share()).tensor(), 'o'));
}

TEST_F(Connection, BrokenOneIsResumedWithItsHoldsAndItsWaits) {
  const Tensor held = filled(client, 32 * kMiB, 'h');
  const std::jthread waiter([&] { EXPECT_TRUE(is_filled(client.get("x", {.timeout = kForever}).tensor(), 'x')); });
  EXPECT_TRUE(comes_to_wait(client, 1));
  EXPECT_EQ(break_connections(daemon), 1);
  EXPECT_EQ(client.pools().at(0).used_bytes, 32 * kMiB);
  EXPECT_EQ(client.status().clients, 0U);
  client.put("x", filled(client, 100, 'x'));
}

TEST_F(Connection, CallInFlightTakesEffectOnceWhenItBreaks) {
  const std::string ticket = filled(client, 100, 't').share({.claims = 500});
  std::atomic<int> claimed = 0;
  const std::jthread breaker([&] {
    for (int next = 0; next < 500; next += 50) {
      while (claimed < next) std::this_thread::yield();
      break_connections(daemon);
    }
  });
  const AtExit let_it_finish([&] { claimed = 500; });
  for (; claimed < 500; ++claimed) ASSERT_TRUE(is_filled(client.claim(ticket).tensor(), 't'));
  EXPECT_ERROR(not_found, "used up", client.claim(ticket));
  EXPECT_TRUE(comes_to_use(client, 0));
}

TEST_F(Connection, MakerThatFailsWhileItIsBrokenStillGivesWay) {
  const auto break_and_fail = [&]() -> Value { throw std::logic_error(cat(break_connections(daemon))); };
  EXPECT_THROW(client.get_or_put("name", break_and_fail), std::logic_error);
  const Client other = daemon.connect();
  const auto make = [&] { return Value(filled(other, 1, 'o')); };
  EXPECT_TRUE(is_filled(other.get_or_put("name", make, {.timeout = Seconds(5)}).tensor(), 'o'));
}

TEST_F(Close, GivesBackTheCacheAndLeavesTensorsValid) {
  const Client observer = daemon.connect();
  const Client copy = client;
  Tensor held = filled(client, 2 * kMiB, 'h');
  allocate(client, 8 * kMiB);
  client.close();
  client.close();
  EXPECT_ERROR(closed, "connect()", copy.names());
  EXPECT_ERROR(closed, "connect()", allocate(client, 8 * kMiB));
  EXPECT_ERROR(closed, "connect()", Client().status());
  EXPECT_TRUE(eventually([&] { return observer.clients().at(0).cached_bytes == 0; }));
  exhaust(observer, 2 * kMiB, 'x');
  EXPECT_TRUE(is_filled(observer.claim(held.share()).tensor(), 'h'));
  held.close();
  EXPECT_TRUE(eventually([&] { return observer.clients().empty(); }));
  EXPECT_TRUE(comes_to_use(observer, 0));
}

TEST_F(Close, EndsOtherThreadsWaits) {
  const Client observer = daemon.connect();
  const Tensor keeps_the_session = allocate(client, 60 * kMiB);
  {
    const std::jthread getter([&] { EXPECT_ERROR(closed, "closed", client.get("x", {.timeout = kForever})); });
    const std::jthread allocator(
        [&] { EXPECT_ERROR(closed, "closed", allocate(client, 8 * kMiB, {.timeout = kForever})); });
    EXPECT_TRUE(comes_to_wait(observer, 2));
    client.close();
  }
  EXPECT_TRUE(comes_to_wait(observer, 0));
}

TEST_F(Close, ClientsThatAreDroppedLeaveNoDescriptors) {
  client.put("name", filled(client, 100, 'n'));
  const std::size_t descriptors = open_descriptors(::getpid());
  for (int round = 0; round < 20; ++round) {
    const Tensor outlives_its_client = daemon.connect().get("name").tensor();
    allocate(daemon.connect(), 100);
  }
  EXPECT_EQ(open_descriptors(::getpid()), descriptors);
}

TEST_F(Threads, OneThreadsWaitBlocksNoOthersCall) {
  std::vector<std::jthread> waiters;
  waiters.reserve(4);
  for (char byte = 0; byte < 4; ++byte) {
    waiters.emplace_back(
        [&, byte] { EXPECT_TRUE(is_filled(client.get(cat(int{byte}), {.timeout = kForever}).tensor(), byte)); });
  }
  for (char byte = 4; byte-- > 0;) {
    EXPECT_TRUE(comes_to_wait(client, byte + 1));
    client.put(cat(int{byte}), filled(client, 100, byte));
    waiters.pop_back();
  }
}

TEST_F(Threads, EachOfManyWaitersGetsItsOwnReplyWhileOthersTimeOut) {
  constexpr char kWaiters = 48;
  std::vector<std::jthread> threads;
  threads.reserve(kWaiters);
  for (char byte = 0; byte < kWaiters; ++byte) {
    threads.emplace_back([&, byte] {
      // Whoever reads for all keeps leaving, and another must take over.
      EXPECT_ERROR(timeout, "never", client.get("never", {.timeout = Seconds(0.001 * (byte + 1))}));
      EXPECT_TRUE(is_filled(client.get(cat(int{byte}), {.timeout = kPatient}).tensor(), byte));
    });
  }
  for (char byte = 0; byte < kWaiters; ++byte) client.put(cat(int{byte}), filled(client, 100, byte));
}

TEST_F(Threads, ShareOneClientUnderPressureWithoutMixingUpBytes) {
  const auto work = [&](char byte) {
    const std::string name = cat(int{byte});
    for (std::uint64_t round = 0; round < 100; ++round) {
      const std::uint64_t bytes = round % 10 == 0 ? 4 * kMiB : 1 + round * 97;
      const Tensor scratch = filled(client, bytes, byte, {.timeout = kForever});
      client.put(name, filled(client, bytes, byte, {.timeout = kForever}));
      const Tensor got = client.claim(client.get(name).tensor().share()).tensor();
      if (round % 7 == 0) client.trim();
      ASSERT_EQ(got.nbytes(), bytes);
      ASSERT_TRUE(is_filled(got, byte) && is_filled(scratch, byte) && scratch.can_mut());
      client.remove(name);
    }
  };
  std::vector<std::jthread> workers;
  workers.reserve(4);
  for (char byte = 1; byte <= 4; ++byte) workers.emplace_back(work, byte);
  workers.clear();
  EXPECT_TRUE(comes_to_use(client, 0));
}

}  // namespace
}  // namespace tensord::test
