// The verbs that a wheel's user needs in the place of a package manager and systemd.

#include <filesystem>

#include "cli/fixture.hpp"
#include "support/users.hpp"

namespace tensord::test {
namespace {

using Stopping = CliTest;

TEST_F(Stopping, RefusesWhileAnythingWouldBeLostAndThenEndsTheKeeperToo) {
  const Client client = daemon_.connect();
  client.put("name", matrix());
  EXPECT_TRUE(refused(ctl({"stop"}), 1, "still has 1 name; add --force"));
  const std::string ticket = client.share(matrix());
  Tensor held = client.get("name").tensor();
  Receiver receiver = client.receiver("frames");
  client.remove("name");
  EXPECT_TRUE(refused(ctl({"stop"}), 1, "1 ticket, 1 channel, 1 client that holds tensors"));

  std::ignore = client.claim(ticket);
  held.close();
  receiver.close();
  const pid_t pid = client.status().pid;
  EXPECT_EQ(output({"stop"}), cat("Stopped the daemon, pid ", pid, "\n"));
  EXPECT_FALSE(std::filesystem::exists(daemon_.socket()));
  EXPECT_EQ(daemon_.keeper().wait(), 0);
}

TEST_F(Stopping, ByForceLeavesWhatIsMappedReadable) {
  const Tensor held = daemon_.connect().tensor(matrix(1));
  EXPECT_TRUE(contains(output({"--json", "stop", "--force"}), "stopped_pid"));
  EXPECT_EQ(daemon_.keeper().wait(), 0);
  EXPECT_EQ(held.data<float>()[5], 6);
}

TEST(StoppingAsAnotherUser, IsRefusedEvenByForce) {
  constexpr uid_t kOther = 61001;
  if (!can_become(kOther)) GTEST_SKIP() << "it needs root, to act as another user";
  const Daemon daemon("[pool.default]\nwriters = ['*']\n");
  // The build may lie where that user cannot look.
  const TempDir folder;
  std::filesystem::create_directories(folder / "bin");
  std::filesystem::create_directories(folder / "lib");
  std::filesystem::copy_file(program("tensorctl"), folder / "bin/tensorctl");
  std::filesystem::copy_file(program("../lib/libtensord.so.0"), folder / "lib/libtensord.so.0");
  for (const TempDir* open : {&folder, &daemon.folder()})
    std::filesystem::permissions(*open / "", std::filesystem::perms::others_exec, std::filesystem::perm_options::add);
  const Outcome outcome = run({"/usr/bin/setpriv", cat("--reuid=", kOther), cat("--regid=", kOther), "--clear-groups",
                               folder / "bin/tensorctl", "--socket", daemon.socket(), "stop", "--force"});
  EXPECT_TRUE(refused(outcome, 1, "only root and the daemon's own user"));
}

using Removing = CliTest;

TEST_F(Removing, ByPrefixTakesThoseNamesAndRefusesAnEmptyOne) {
  const Client client = daemon_.connect();
  for (const char* name : {"kv/a", "kv/b", "kv", "-x/1", "other"}) client.put(name, matrix());
  EXPECT_TRUE(refused(ctl({"rm", "--prefix", ""}), 2, "empty"));
  EXPECT_TRUE(refused(ctl({"rm", "--prefix=", "other"}), 2, "empty"));
  EXPECT_EQ(client.names().size(), 5U);
  EXPECT_EQ(output({"rm", "kv/b", "--prefix", "kv/"}), "Removed 'kv/b'\nRemoved 'kv/a'\n");
  EXPECT_EQ(output({"rm", "--prefix=-x"}), "Removed '-x/1'\n");
  EXPECT_EQ(output({"rm", "--prefix", "none"}), "");
  EXPECT_EQ(client.names(), (Words{"kv", "other"}));
}

TEST(Completing, NeedsNoDaemonAndOffersVerbsAndOptionsInBash) {
  const auto offered = [](const std::string& words) {
    const std::string script = cat(R"(source <("$0" completion bash); COMP_WORDS=(tensorctl )", words, R"()
      COMP_CWORD=$((${#COMP_WORDS[@]} - 1))
      _tensorctl tensorctl "${COMP_WORDS[-1]}" "${COMP_WORDS[-2]}"; echo "${COMPREPLY[*]}")");
    return run({"/bin/bash", "-c", script, program("tensorctl")}).out;
  };
  EXPECT_EQ(offered("st"), "status stop\n");
  EXPECT_EQ(offered("--socket x stop --f"), "--force\n");
  EXPECT_EQ(offered("completion z"), "zsh\n");
  EXPECT_TRUE(run({program("tensorctl"), "completion", "zsh"}).out.starts_with("#compdef tensorctl\n"));
  EXPECT_TRUE(refused(run({program("tensorctl"), "completion", "fish"}), 2, "use bash or zsh"));
}

}  // namespace
}  // namespace tensord::test
