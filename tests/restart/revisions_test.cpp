// Revisions rise across full stops, whatever the clock does and whichever mark is left.

#include <csignal>
#include <thread>

#include "support/tensors.hpp"

namespace tensord::test {
namespace {

class Revisions : public testing::Test {
 protected:
  static constexpr std::uint64_t kExactInJson = 1ULL << 53;

  std::uint64_t put() { return client.put("name", filled(client, 1, 'n')); }
  std::uint64_t put_after_full_stop() {
    daemon.kill();
    daemon.start();
    return put();
  }
  [[nodiscard]] std::string mark() const { return daemon.socket() + ".revisions"; }

  const TempDir home;
  // Of each daemon that is started from now on. An empty value unsets.
  std::map<std::string, std::string> environment{{"HOME", home.path()}, {"XDG_STATE_HOME", ""}};
  Daemon daemon{pool_config("64MiB"),
                [this] {
                  for (const auto& [name, value] : environment)
                    value.empty() ? ::unsetenv(name.c_str()) : ::setenv(name.c_str(), value.c_str(), 1);
                },
                {},
                program("faulty_daemon")};
  Client client = daemon.connect();
};

TEST_F(Revisions, ClientThatOutlivesAStopGetsTheNextAsNewer) {
  std::uint64_t seen = 0;
  for (int count = 0; count < 5; ++count) seen = put();
  daemon.keeper().signal(SIGTERM);
  ASSERT_EQ(daemon.keeper().wait(), 0);
  daemon.start();
  const Client other = daemon.connect();
  const std::jthread waiter(
      [&] { EXPECT_TRUE(is_filled(client.get("name", {.timeout = kPatient, .newer_than = seen}).tensor(), 'o')); });
  EXPECT_TRUE(comes_to_wait(other, 1));
  other.put("name", filled(other, 1, 'o'));
}

TEST_F(Revisions, GoOnByOneAcrossARestart) {
  const std::uint64_t before = put();
  daemon.restart();
  EXPECT_EQ(put(), before + 1);
}

// As after release 0.1.0, which left none.
TEST_F(Revisions, RiseByTheClockAloneWithoutMarks) {
  const std::uint64_t before = put();
  ASSERT_TRUE(std::filesystem::remove(mark()) && std::filesystem::remove(home / ".local/state/tensord/revisions"));
  EXPECT_GT(put_after_full_stop(), before);
}

TEST_F(Revisions, RiseWhenTheClockStepsBackOrStandsStillWithEitherMark) {
  std::uint64_t last = put();
  environment["FAULT_TIME_OF_DAY"] = "1000";
  for (const std::string& removed : {mark(), home / ".local", mark()}) {
    ASSERT_NE(std::filesystem::remove_all(removed), 0U);
    const std::uint64_t before = std::exchange(last, put_after_full_stop());
    EXPECT_GT(last, before) << removed;
  }
}

TEST_F(Revisions, RiseForAServiceWithOnlyItsStateDirectory) {
  const TempDir state;
  environment = {{"STATE_DIRECTORY", state.path()}};
  const std::uint64_t before = put_after_full_stop();
  ASSERT_TRUE(std::filesystem::remove(mark()));
  environment["FAULT_TIME_OF_DAY"] = "0";
  EXPECT_GT(put_after_full_stop(), before);
}

TEST_F(Revisions, StayExactInJsonAfterAClockFarAheadOrADamagedMark) {
  environment["FAULT_TIME_OF_DAY"] = "99999999999";
  std::uint64_t last = put_after_full_stop();
  environment.erase("FAULT_TIME_OF_DAY");
  for (const char* damaged : {"", "rubbish", "tensord revisions 1 9999999999999999\n"}) {
    std::ofstream(mark()) << damaged;
    const std::uint64_t before = std::exchange(last, put_after_full_stop());
    EXPECT_GT(last, before);
    EXPECT_LT(last, kExactInJson);
  }
}

TEST_F(Revisions, MarkOfFormat1IsRead) {
  std::ofstream(mark()) << "tensord revisions 1 5000000000000000\n";
  EXPECT_EQ(put_after_full_stop(), 5000000000000001U);
}

TEST_F(Revisions, LinkInPlaceOfAMarkIsNotFollowedAndTheLogSaysWhenNoneCanBeLeft) {
  environment["XDG_STATE_HOME"] = "/dev/null/state";
  std::filesystem::create_symlink(home.write("notes", "precious"), mark());
  put_after_full_stop();
  EXPECT_EQ(read_file(home / "notes"), "precious");
  EXPECT_TRUE(contains(daemon.log(), "only if the clock does"));
}

}  // namespace
}  // namespace tensord::test
