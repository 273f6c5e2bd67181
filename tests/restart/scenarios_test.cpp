// What clients see when the daemon is killed and its keeper starts the next.

#include <sys/wait.h>

#include <csignal>
#include <thread>

#include "support/tensors.hpp"

namespace tensord::test {
namespace {

namespace fs = std::filesystem;

class Restart : public testing::Test {
 protected:
  // Nothing is served, and nothing handled, until the pause is over. The daemon is then killed.
  void kill_after(const std::function<void()>& pause) {
    daemon.process().stop();
    pause();
    daemon.restart();
  }

  Daemon daemon{pool_config("64MiB")};
  Client client = daemon.connect();
};
using FullStop = Restart;

TEST_F(Restart, NewWorkerAttachesToTheModelWithoutReloading) {
  const auto load = [&] { return Value(filled(client, 8 * kMiB, 'm')); };
  const std::uint64_t revision = client.get_or_put("model", load, {.put = {.meta = {{"from", "disk"}}}}).revision();
  client.close();
  daemon.restart();

  const auto reload = []() -> Value { throw std::logic_error("it was loaded again"); };
  const Value model = daemon.connect().get_or_put("model", reload);
  EXPECT_TRUE(is_filled(model.tensor(), 'm'));
  EXPECT_EQ(model.revision(), revision);
  EXPECT_EQ(model.meta(), (Meta{{"from", "disk"}}));
}

TEST_F(Restart, RunningClientsCarryOnWithTheirHoldsTicketsVersionsAndLocks) {
  const Tensor held = filled(client, 4 * kMiB, 'h');
  held.write().close();
  const std::string ticket = filled(client, 100, 't').share({.claims = 2});
  EXPECT_TRUE(is_filled(client.claim(ticket).tensor(), 't'));
  const std::uint64_t removed = client.put("gone", filled(client, 1, 'g'));
  client.remove("gone");
  const std::string own = held.share();
  auto guard = held.write();
  daemon.restart();

  const Client other = daemon.connect();
  exhaust(other, 2 * kMiB, 'x');
  const Tensor same = other.claim(own).tensor();
  EXPECT_TRUE(is_filled(same, 'h'));
  EXPECT_EQ(same.version(), 1U);
  EXPECT_ERROR(timeout, "", same.read(kBrief));
  guard.close();
  EXPECT_EQ(same.version(), 2U);
  EXPECT_TRUE(is_filled(client.claim(ticket).tensor(), 't'));
  EXPECT_ERROR(not_found, "used up", client.claim(ticket));
  EXPECT_GT(client.put("next", filled(client, 1, 'n')), removed);
}

TEST_F(Restart, ClientsThatDiedMeanwhileAreCleanedUp) {
  const Tensor shared = filled(client, 2 * kMiB, 's');
  const std::string ticket = shared.share();
  Process holder([&](const Line& parent) {
    const Client own = daemon.connect();
    const Tensor held = filled(own, 8 * kMiB, 'h');
    const auto guard = own.claim(ticket).tensor().write();
    parent.send();
    parent.receive();
  });
  holder.receive();
  kill_after([&] { holder.kill(); });
  EXPECT_EQ(client.pools().at(0).used_bytes, 2 * kMiB);
  EXPECT_EQ(client.status().clients, 0U);
  shared.write(Seconds(0)).close();
}

TEST_F(Restart, WhatWasReleasedMeanwhileIsFree) {
  client.put("name", filled(client, 8 * kMiB, 'n'));
  Tensor got = client.get("name").tensor();
  client.remove("name");
  kill_after([&] { got.close(); });
  EXPECT_EQ(daemon.pool().used_bytes, 0U);
}

TEST_F(Restart, WaitsGoOnThroughManyRestarts) {
  const Client other = daemon.connect();
  Tensor fills_the_pool = allocate(other, 60 * kMiB);
  const std::jthread getter([&] { EXPECT_TRUE(is_filled(client.get("x", {.timeout = kForever}).tensor(), 'x')); });
  const std::jthread allocator(
      [&] { EXPECT_EQ(allocate(client, 8 * kMiB, {.timeout = kForever}).nbytes(), 8 * kMiB); });
  for (int round = 0; round < 25; ++round) {
    EXPECT_TRUE(comes_to_wait(other, 2));
    daemon.restart();
  }
  fills_the_pool.close();
  other.put("x", filled(other, 1, 'x'));
}

TEST_F(Restart, TimeoutOfAWaitDoesNotBeginAgain) {
  std::atomic<bool> timed_out = false;
  const std::jthread getter([&] {
    EXPECT_ERROR(timeout, "no name", client.get("x", {.timeout = Seconds(0.5)}));
    timed_out = true;
  });
  EXPECT_TRUE(eventually([&] {
    // A call that no daemon lives to hear of would rightly fail as unavailable.
    if (client.status().waiting == 1) daemon.restart();
    return timed_out.load();
  }));
}

TEST_F(Restart, MakerStaysElected) {
  const Client other = daemon.connect();
  const auto never = []() -> Value { throw std::logic_error("a second maker"); };
  client.get_or_put("name", [&] {
    daemon.restart();
    EXPECT_ERROR(timeout, "still making", other.get_or_put("name", never, {.timeout = kBrief}));
    return Value(filled(client, 1, 'm'));
  });
  EXPECT_TRUE(is_filled(other.get_or_put("name", never).tensor(), 'm'));
}

TEST_F(Restart, MakerThatGaveUpUnheardAndStaysIdleStillGivesWay) {
  const auto stop_and_fail = [&]() -> Value {
    daemon.process().stop();
    throw std::logic_error("no");
  };
  EXPECT_THROW(client.get_or_put("name", stop_and_fail), std::logic_error);
  daemon.restart();
  const Client other = daemon.connect();
  const auto make = [&] { return Value(filled(other, 1, 'o')); };
  EXPECT_TRUE(is_filled(other.get_or_put("name", make, {.timeout = Seconds(0)}).tensor(), 'o'));
}

TEST_F(Restart, ChildOfAForkThatNoDaemonHeardOfKeepsItsTensorsThoughItsParentHasEnded) {
  Process parent([&](const Line& test) {
    const Client own = daemon.connect();
    const Tensor tensor = filled(own, 8 * kMiB, 'f');
    Tensor released = filled(own, 4 * kMiB, 'r');
    test.send();
    test.receive();
    if (::fork() != 0) return released.close();
    test.receive();
    test.send(
        cat(is_filled(tensor, 'f'), is_filled(released, 'r'), is_filled(own.claim(tensor.share()).tensor(), 'f')));
  });
  parent.receive();
  kill_after([&] {
    parent.send();
    EXPECT_EQ(parent.wait(), 0);
  });
  EXPECT_EQ(client.pools().at(0).used_bytes, 12 * kMiB);
  exhaust(client, 2 * kMiB, 'x');
  parent.send();
  EXPECT_EQ(parent.receive(), "111");
  EXPECT_TRUE(comes_to_use(client, 0));
}

TEST_F(Restart, ReleaseThatFollowedSuchAForkIsNotLost) {
  Tensor tensor = filled(client, 8 * kMiB, 'f');
  kill_after([&] {
    EXPECT_EQ(Process([](const Line&) {}).wait(), 0);
    tensor.close();
  });
  EXPECT_TRUE(comes_to_use(daemon.connect(), 0));
}

TEST_F(Restart, ConnectingGoesOnWithTheNextDaemon) {
  for (int round = 0; round < 10; ++round) {
    const pid_t before = daemon.pid();
    const std::jthread killer([&] { daemon.crash(); });
    EXPECT_EQ(daemon.connect().pools().size(), 1U);
    daemon.await_successor_of(before);
  }
}

TEST_F(Restart, TicketsAndNamesExpireAsTheyWouldHave) {
  const std::string lasting = filled(client, 2 * kMiB, 'l').share({.ttl = Seconds(600)});
  std::ignore = filled(client, 4 * kMiB, 'b').share({.ttl = Seconds(0.2)});
  client.put("brief", filled(client, 8 * kMiB, 'b'), {.ttl = Seconds(0.2)});
  daemon.restart();
  EXPECT_TRUE(comes_to_use(client, 2 * kMiB));
  EXPECT_TRUE(is_filled(client.claim(lasting).tensor(), 'l'));
}

TEST_F(Restart, StoreGivesUpWhatHasEnded) {
  const std::size_t before = open_descriptors(daemon.keeper().pid());
  {
    const Client other = daemon.connect();
    const auto tensors = exhaust(other, 4 * kMiB, 'x');
    daemon.restart();
    EXPECT_EQ(other.pools().at(0).buffers, 16U);
    EXPECT_GE(open_descriptors(daemon.keeper().pid()), before + 4);
  }
  EXPECT_TRUE(comes_to_use(client, 0));
  client.trim();
  // The client's own two may not have reached the keeper when it was counted.
  EXPECT_TRUE(eventually([&] { return open_descriptors(daemon.keeper().pid()) <= before + 2; }));
}

TEST(RestartWithAQuota, ChargesStay) {
  Daemon daemon(pool_config("64MiB", "quota = '10MiB'"));
  const Client client = daemon.connect();
  client.put("name", filled(client, 8 * kMiB, 'n'));
  daemon.restart();
  EXPECT_ERROR(out_of_memory, "quota", allocate(client, 4 * kMiB));
  client.remove("name");
  EXPECT_EQ(allocate(client, 4 * kMiB).nbytes(), 4 * kMiB);
}

TEST(RestartWithPosixSegments, NamesInDevShmStayUntilTheirSegmentsGo) {
  Daemon daemon(pool_config("64MiB", "backing = 'posix'"));
  const Client client = daemon.connect();
  client.put("name", filled(client, 2 * kMiB, 'n'));
  const std::string name(client.get("name").tensor().shm_name());
  daemon.restart();
  EXPECT_EQ(daemon.connect().get("name").tensor().shm_name(), name);
  EXPECT_EQ(read_file("/dev/shm" + name), std::string(2 * kMiB, 'n'));
  client.remove("name");
  EXPECT_TRUE(eventually([&] { return client.trim(), !fs::exists("/dev/shm" + name); }));
}

// Only this daemon's files are removed. With the default backing it has none there.
TEST(WipedDevShm, LosesNothing) {
  Daemon daemon("[pool.default]\ncapacity = '64MiB'\n[pool.named]\ncapacity = '64MiB'\nbacking = 'posix'\n");
  const Client client = daemon.connect();
  client.put("plain", filled(client, 2 * kMiB, 'p'));
  client.put("named", filled(client, 2 * kMiB, 'n', {.pool = "named"}));
  std::size_t removed = 0;
  for (const auto& entry : fs::directory_iterator(cat("/proc/", daemon.pid(), "/fd"))) {
    std::error_code closed;
    const std::string file = fs::read_symlink(entry, closed);
    if (file.starts_with("/dev/shm/tensord-")) removed += fs::remove(file);
  }
  EXPECT_EQ(removed, 1U);

  for (int round = 0; round < 2; ++round) {
    const Client worker = daemon.connect();
    EXPECT_TRUE(is_filled(worker.get("plain").tensor(), 'p'));
    EXPECT_TRUE(is_filled(worker.get("named").tensor(), 'n'));
    EXPECT_TRUE(is_filled(filled(worker, 4 * kMiB, 'w', {.pool = "named"}), 'w'));
    daemon.restart();
  }
}

TEST_F(FullStop, FirstCallAfterOneThatNobodyNoticedWorks) {
  std::uint64_t revision = 0;
  const std::vector<std::function<void()>> calls{
      [&] { EXPECT_TRUE(client.names().empty()); },
      [&] { EXPECT_ERROR(not_found, "name", client.get("name")); },
      [&] { EXPECT_TRUE(is_filled(filled(client, 16 * kMiB, 'e'), 'e')); },
      [&] { EXPECT_TRUE(is_filled(client.zeros({16 * kMiB}, DType::uint8), 0)); },
      [&] { EXPECT_GT(client.put("other", filled(client, 100, 'o')), revision); },
  };
  for (const auto& call : calls) {
    revision = client.put("name", filled(client, 100, 'n'));
    allocate(client, 100);
    daemon.kill();
    daemon.start();
    call();
  }
}

TEST_F(FullStop, LeavesTheClientNoDescriptors) {
  client.put("name", filled(client, 100, 'n'));
  const std::size_t before = open_descriptors(::getpid());
  for (int round = 0; round < 5; ++round) {
    daemon.kill();
    EXPECT_ERROR(unavailable, daemon.socket(), client.names());
    daemon.start();
    client.put("name", filled(client, 100, 'n'));
  }
  EXPECT_EQ(open_descriptors(::getpid()), before);
}

}  // namespace
}  // namespace tensord::test
