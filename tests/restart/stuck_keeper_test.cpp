// The daemon goes on without its keeper, and what it could not hand over meanwhile outlives it all the same.

#include <csignal>

#include "support/tensors.hpp"

namespace tensord::test {
namespace {

// In a pool with POSIX backing, each has a segment of its own. The keeper's socket has room for under 300 messages.
constexpr std::uint64_t kOwnSegment = kMiB + 1;

class StuckKeeper : public testing::Test {
 protected:
  // Two descriptors each, and one for each name.
  void add_clients_and_names(int count) {
    for (int index = 0; index < count; ++index) {
      clients.push_back(daemon.connect());
      if (index % 10 == 0) client.put(cat(names++), filled(client, kOwnSegment, 'n'));
    }
  }
  void expect_all_there() const {
    for (int name = 0; name < names; ++name) EXPECT_TRUE(is_filled(client.get(cat(name)).tensor(), 'n'));
    EXPECT_EQ(client.status().clients, clients.size());
    EXPECT_FALSE(contains(daemon.log(), "dropped")) << daemon.log();
  }
  void come_and_go(int count) const {
    for (int index = 0; index < count; ++index) static_cast<void>(daemon.connect());
    ASSERT_TRUE(eventually([&] { return client.status().clients == clients.size(); }));
  }
  [[nodiscard]] bool keeper_comes_to_hold(std::size_t descriptors) {
    return eventually([&] { return open_descriptors(daemon.keeper().pid()) == descriptors; });
  }
  // Once it has read the first daemon's last word on starting, and the client's descriptors.
  std::size_t stop_keeper() {
    daemon.restart();
    EXPECT_EQ(client.status().clients, 0U);
    std::size_t before = 0;
    EXPECT_TRUE(eventually([&] {
      before = open_descriptors(daemon.keeper().pid());
      return static_cast<bool>(contains(read_file(cat("/proc/", daemon.keeper().pid(), "/status")), "S (sleeping)")) &&
             open_descriptors(daemon.keeper().pid()) == before;
    }));
    daemon.keeper().stop();
    return before;
  }

  Daemon daemon{pool_config("1GiB", "backing = 'posix'")};
  Client client = daemon.connect();
  std::vector<Client> clients;
  int names = 0;
};

TEST_F(StuckKeeper, HoldsNobodyUpAndCatchesUpWhenItGoesOn) {
  const std::size_t before = stop_keeper();
  come_and_go(300);
  add_clients_and_names(200);
  come_and_go(300);
  expect_all_there();

  daemon.keeper().signal(SIGCONT);
  EXPECT_TRUE(keeper_comes_to_hold(before + 2 * clients.size() + names));
  daemon.restart();
  expect_all_there();
}

TEST_F(StuckKeeper, LosesNothingWhenTheDaemonDiesMeanwhile) {
  const std::size_t before = stop_keeper();
  come_and_go(100);
  add_clients_and_names(200);
  come_and_go(50);
  clients.resize(180);
  const pid_t first = daemon.pid();
  daemon.crash();

  daemon.keeper().signal(SIGCONT);
  daemon.await_successor_of(first);
  daemon.restart();
  expect_all_there();
  EXPECT_TRUE(keeper_comes_to_hold(before + 2 * clients.size() + names));
}

}  // namespace
}  // namespace tensord::test
