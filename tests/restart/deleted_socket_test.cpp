// A socket that is deleted or moved comes back, with the contents behind it.

#include <sys/stat.h>

#include <csignal>

#include "support/tensors.hpp"

namespace tensord::test {
namespace {

class DeletedSocket : public testing::TestWithParam<const char*> {
 protected:
  using Path = std::filesystem::path;

  DeletedSocket() { client.put("name", filled(client, 2 * kMiB, 'n')); }
  ~DeletedSocket() override {
    started.signal(SIGTERM);
    started.wait();
  }

  Process start() const {
    std::filesystem::create_directories(socket.parent_path());
    ::chmod(top.c_str(), 0750);
    ::chmod(socket.parent_path().c_str(), 0711);
    const std::string config = folder.write("tensord.toml", pool_config("16MiB", "backing = 'posix'"));
    return {{program("tensord"), "--config", config, "--socket", socket, GetParam()}, folder / "log"};
  }
  void expect_it_back() const {
    EXPECT_TRUE(is_filled(connect({.socket = socket, .timeout = kPatient}).get("name").tensor(), 'n'));
    EXPECT_EQ(std::filesystem::status(top).permissions(), std::filesystem::perms(0750));
    EXPECT_EQ(std::filesystem::status(socket.parent_path()).permissions(), std::filesystem::perms(0711));
    EXPECT_EQ(std::filesystem::status(socket).permissions(), std::filesystem::perms(0666));
  }
  [[nodiscard]] bool comes_to_say(std::string_view words) const {
    return eventually([&] { return static_cast<bool>(contains(read_file(folder / "log"), words)); });
  }

  const TempDir folder;
  const Path top = folder / "top";
  const Path socket = top / "run/socket";
  Process started = start();
  Client client = connect({.socket = socket, .timeout = kPatient});
};

using DeletedSocketUnderAKeeper = DeletedSocket;

TEST_P(DeletedSocket, ComesBackWithItsFoldersAndGoesWithTheDaemon) {
  std::filesystem::remove(socket);
  expect_it_back();
  std::filesystem::remove_all(top);
  expect_it_back();
  std::filesystem::rename(top, folder / "moved");
  expect_it_back();
  std::filesystem::rename(socket, folder / "moved socket");
  expect_it_back();
  EXPECT_TRUE(std::filesystem::exists(socket.native() + ".revisions"));

  started.signal(SIGTERM);
  EXPECT_EQ(started.wait(), 0);
  EXPECT_FALSE(std::filesystem::exists(socket));
}

TEST_P(DeletedSocket, LetsNoSecondDaemonStartMeanwhile) {
  const ServingProcess serving(client.status().pid);
  serving.stop();
  std::filesystem::remove_all(top);
  const Outcome second = run({program("tensord"), "--socket", top / "../top/run/socket", "--idle-exit=1ms"});
  EXPECT_EQ(second.status, 1);
  EXPECT_TRUE(contains(second.err, "another daemon already serves"));
  serving.signal(SIGCONT);
  expect_it_back();
}

TEST_P(DeletedSocket, WaitsForAFileThatIsInItsPlace) {
  std::filesystem::rename(folder.write("notes", "precious"), socket);
  EXPECT_TRUE(comes_to_say("exists and is not a socket"));
  EXPECT_EQ(read_file(socket), "precious");
  std::filesystem::remove(socket);
  expect_it_back();
}

TEST_P(DeletedSocketUnderAKeeper, IsNotMadeInAFolderThatAnotherUserHasMadeMeanwhile) {
  const std::string foreign = folder / "foreign";
  std::filesystem::create_directory(foreign);
  if (::chown(foreign.c_str(), 60011, 60011) != 0) GTEST_SKIP() << "only root can give a folder to another user";
  const ServingProcess serving(client.status().pid);
  serving.stop();
  std::filesystem::remove_all(top);
  std::filesystem::rename(foreign, top);
  serving.signal(SIGCONT);
  EXPECT_TRUE(comes_to_say("now belongs to user 60011"));
  EXPECT_TRUE(std::filesystem::remove(top));
  expect_it_back();
}

TEST_P(DeletedSocketUnderAKeeper, IsMadeAgainByTheNextDaemonWhichPassesItOn) {
  const std::string segment = "/dev/shm" + client.get("name").tensor().shm_name();
  const ServingProcess first(client.status().pid);
  first.stop();
  std::filesystem::remove_all(top);
  first.signal(SIGKILL);
  expect_it_back();

  const pid_t second = client.status().pid;
  ::kill(second, SIGKILL);
  EXPECT_NE(connect({.socket = socket}).status().pid, second);
  expect_it_back();

  const Tensor later = filled(client, 4 * kMiB, 'l');
  started.signal(SIGTERM);
  EXPECT_EQ(started.wait(), 0);
  for (const std::string& path : {segment, "/dev/shm" + later.shm_name()}) EXPECT_FALSE(std::filesystem::exists(path));
}

INSTANTIATE_TEST_SUITE_P(, DeletedSocket, testing::Values("--watchdog=0", "--no-keeper"),
                         [](const auto& run) { return run.index == 0 ? "Keeper" : "NoKeeper"; });
INSTANTIATE_TEST_SUITE_P(, DeletedSocketUnderAKeeper, testing::Values("--watchdog=0"),
                         [](const auto&) { return "Keeper"; });

}  // namespace
}  // namespace tensord::test
