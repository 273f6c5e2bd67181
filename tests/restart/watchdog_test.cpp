// The keeper replaces a daemon that has stopped answering, and no other.

#include <csignal>
#include <thread>

#include "support/tensors.hpp"

namespace tensord::test {
namespace {

constexpr std::chrono::milliseconds kSilence{kSanitized ? 3000 : 1000};

class Watchdog : public testing::Test {
 protected:
  Watchdog() { client.put("name", filled(client, 100, 'n')); }

  Daemon daemon{pool_config("16MiB"), write_no_core_files, {cat("--watchdog=", kSilence.count(), "ms")}};
  Client client = daemon.connect();
  const pid_t first = daemon.pid();
};

TEST_F(Watchdog, ReplacesAStoppedDaemonAndItsCallsAreAnswered) {
  daemon.allow_deaths(1);
  daemon.process().stop();
  EXPECT_TRUE(is_filled(client.get("name").tensor(), 'n'));
  // It is continued so that it can abort, and may answer once more while another of its threads does that.
  EXPECT_TRUE(eventually([&] { return client.status().pid != first; }));
  EXPECT_TRUE(contains(daemon.log(), "the daemon has stopped answering"));
}

TEST_F(Watchdog, SparesADaemonThatWasFrozenWithTheKeeperAndOneThatIsIdle) {
  daemon.keeper().stop();
  daemon.process().stop();
  std::this_thread::sleep_for(kSilence * 3 / 2);
  // The keeper wakes first, and finds no heartbeat.
  daemon.keeper().signal(SIGCONT);
  std::this_thread::sleep_for(kSilence / 20);
  daemon.process().signal(SIGCONT);
  std::this_thread::sleep_for(kSilence * 3 / 2);
  EXPECT_EQ(client.status().pid, first);
}

TEST(WatchdogOfAStart, KillsASuccessorThatNeverServesAndIgnoresSigabrt) {
  const TempDir folder;
  const std::string link = folder / "tensord";
  std::filesystem::create_symlink(program("tensord"), link);
  Daemon daemon(pool_config("16MiB"), {}, {cat("--watchdog=", kSilence.count(), "ms")}, link);
  const Client client = daemon.connect();
  client.put("name", filled(client, 100, 'n'));

  std::filesystem::rename(folder.write("stuck", "#!/bin/sh\ntrap '' ABRT\nexec sleep 600\n"), link);
  std::filesystem::permissions(link, std::filesystem::perms::owner_all);
  daemon.allow_deaths(1);
  daemon.restart();
  EXPECT_TRUE(contains(daemon.log(), "the daemon has stopped answering"));
  EXPECT_TRUE(is_filled(client.get("name").tensor(), 'n'));
}

}  // namespace
}  // namespace tensord::test
