#include <fcntl.h>

#include <csignal>

#include "support/tensors.hpp"

namespace tensord::test {
namespace {

namespace fs = std::filesystem;

// Run through a link, which an upgrade turns to another program.
class Keeper : public testing::Test {
 protected:
  Keeper() : keeper_(start()), client(connect({.socket = folder / "socket", .timeout = kPatient})) {
    client.put("name", filled(client, 2 * kMiB, 'n'));
  }
  ~Keeper() override {
    keeper_.signal(SIGTERM);
    keeper_.wait();
  }

  Process start() {
    install(program("tensord"));
    return {{folder / "tensord", "--socket", folder / "socket"}, folder / "log", write_no_core_files};
  }
  void install(const std::string& target) const {
    fs::remove(folder / "tensord");
    fs::create_symlink(target, folder / "tensord");
  }
  void install_script(const std::string& body) const {
    install(folder.write("script", cat("#!/bin/sh\n", body, "\n")));
    fs::permissions(folder / "script", fs::perms::owner_all);
  }
  [[nodiscard]] std::string log() const { return read_file(folder / "log"); }
  [[nodiscard]] bool comes_to_say(std::string_view words) const {
    return eventually([&] { return static_cast<bool>(contains(log(), words)); });
  }
  // Returns the pid of the daemon that serves afterwards.
  pid_t upgrade() {
    const pid_t before = client.status().pid;
    keeper_.signal(SIGUSR2);
    EXPECT_TRUE(eventually([&] { return client.status().pid != before; }));
    return client.status().pid;
  }
  // A word of the header of each of the journal's files that has been used.
  void set_in_journal(off_t offset, std::uint64_t word) const {
    for (const auto& entry : fs::directory_iterator(cat("/proc/", keeper_.pid(), "/fd"))) {
      std::error_code closed;
      if (!fs::read_symlink(entry, closed).string().starts_with("/memfd:tensord-journal")) continue;
      if (fs::file_size(entry) == 0) continue;
      ASSERT_EQ(::pwrite(Fd(::open(entry.path().c_str(), O_WRONLY)).get(), &word, sizeof word, offset), 8);
    }
  }
  void expect_contents() const {
    EXPECT_TRUE(is_filled(connect({.socket = folder / "socket"}).get("name").tensor(), 'n'));
  }
  Process& keeper() { return keeper_; }

  const TempDir folder;

 private:
  Process keeper_;

 protected:
  Client client;
};

TEST_F(Keeper, StartsTheNewlyInstalledProgramOnUpgrade) {
  install_script(cat("echo the new version; exec ", program("tensord"), " \"$@\""));
  upgrade();
  EXPECT_TRUE(contains(log(), "the new version"));
  expect_contents();
}

TEST_F(Keeper, GoesBackToTheProgramThatServedIfTheNewOneDoesNot) {
  for (const char* body : {"exit 1", "kill -ABRT $$"}) {
    install_script(body);
    EXPECT_EQ(read_file(cat("/proc/", upgrade(), "/comm")), "tensord\n");
    expect_contents();
  }
  install(folder / "nothing");
  upgrade();
  expect_contents();
}

TEST_F(Keeper, KeepsEverythingWhileTheJournalIsOfANewerFormat) {
  constexpr off_t kFormatAt = 16;
  const pid_t daemon = client.status().pid;
  const ServingProcess serving(daemon);
  serving.stop();
  set_in_journal(kFormatAt, 1000);
  serving.signal(SIGKILL);
  ASSERT_TRUE(comes_to_say("its contents are kept"));
  EXPECT_TRUE(contains(log(), "it has format 1000"));
  EXPECT_TRUE(contains(log(), "Install the newer tensord again"));

  set_in_journal(kFormatAt, 1);
  keeper().signal(SIGUSR2);
  expect_contents();
  EXPECT_NE(client.status().pid, daemon);
}

TEST_F(Keeper, KeepsEverythingThroughACrashLoop) {
  constexpr int kCrashes = 26;
  for (int crashes = 0; crashes < kCrashes; ++crashes) {
    const pid_t daemon = client.status().pid;
    ::kill(daemon, SIGABRT);
    ASSERT_TRUE(eventually([&] { return ::kill(daemon, 0) != 0; }));
  }
  expect_contents();
}

TEST_F(Keeper, ForwardsAnInterruptEvenToAStoppedDaemon) {
  ServingProcess(client.status().pid).stop();
  keeper().signal(SIGINT);
  EXPECT_EQ(keeper().wait(), 0);
  EXPECT_TRUE(contains(log(), cat("stopping on signal ", SIGINT)));
}

TEST_F(Keeper, EndsWithADaemonThatIsToldToStop) {
  ::kill(client.status().pid, SIGTERM);
  EXPECT_EQ(keeper().wait(), 0);
  EXPECT_FALSE(fs::exists(folder / "socket"));
}

TEST_F(Keeper, TakesTheDaemonWithItWhenItIsKilled) {
  keeper().kill();
  EXPECT_TRUE(eventually([&] { return static_cast<bool>(fails_with(Code::unavailable, "", [&] { client.trim(); })); }));
}

TEST(KeeperOfAConfigInAPipe, GivesItToEachDaemon) {
  const TempDir folder;
  Process keeper({"bash", "-c", R"(exec "$0" --socket "$1" --config <(echo '[pool.piped]'; echo "capacity = '8MiB'"))",
                  program("tensord"), folder / "socket"},
                 folder / "log");
  const Client client = connect({.socket = folder / "socket", .timeout = kPatient});
  const pid_t first = client.status().pid;
  ::kill(first, SIGKILL);
  EXPECT_TRUE(eventually([&] { return client.status().pid != first; }));
  EXPECT_EQ(client.pools().at(0).name, "piped");
}

TEST(FirstProcess, OfAContainerRestartsTheDaemonAndStopsOnSigterm) {
  if (run({"/usr/bin/unshare", "--pid", "--fork", "true"}).status != 0) GTEST_SKIP() << "no PID namespace may be made";
  const TempDir folder;
  Process container({"/usr/bin/unshare", "--pid", "--kill-child", program("tensord"), "--socket", folder / "socket"},
                    folder / "log");
  const Client client = connect({.socket = folder / "socket", .timeout = kPatient});
  client.put("name", filled(client, 100, 'n'));
  const auto child_of = [](pid_t parent) {
    for (const auto& entry : fs::directory_iterator("/proc")) {
      if (contains(read_file(entry.path() / "status"), cat("\nPPid:\t", parent, "\n")))
        return std::stoi(entry.path().filename());
    }
    fail(Code::not_found, "process ", parent, " has no child");
  };
  const pid_t keeper = child_of(container.pid());
  const pid_t first = client.status().pid;
  ::kill(child_of(keeper), SIGKILL);
  EXPECT_TRUE(eventually([&] { return client.status().pid != first; }));
  EXPECT_TRUE(is_filled(client.get("name").tensor(), 'n'));
  ::kill(keeper, SIGTERM);
  EXPECT_EQ(container.wait(), 0);
}

TEST(NoKeeper, IsOneProcess) {
  const TempDir folder;
  const Process daemon({program("tensord"), "--no-keeper", "--socket", folder / "socket"}, folder / "log");
  EXPECT_EQ(connect({.socket = folder / "socket", .timeout = kPatient}).status().pid, daemon.pid());
}

TEST(OnDemandDaemon, HasAKeeperAndLeavesItsStartersSupervisorAlone) {
  const TempDir folder;
  const std::string socket = folder / "socket";
  Process starter({program("tensord"), "--on-demand", "--idle-exit", "60", "--socket", socket}, folder / "log", [&] {
    ::setenv("NOTIFY_SOCKET", (folder / "notify").c_str(), 1);
    ::setenv("FDSTORE", "1000", 1);
  });
  ASSERT_EQ(starter.wait(), 0);
  const Client client = connect({.socket = socket});
  client.put("name", filled(client, 100, 'n'));
  const pid_t first = client.status().pid;
  ::kill(first, SIGKILL);
  EXPECT_TRUE(eventually([&] { return client.status().pid != first; }));
  EXPECT_TRUE(is_filled(client.get("name").tensor(), 'n'));
  ::kill(client.status().pid, SIGTERM);
  EXPECT_TRUE(eventually([&] { return !fs::exists(socket); }));
}

}  // namespace
}  // namespace tensord::test
