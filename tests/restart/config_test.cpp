// The next daemon reads the config again, which may have changed.

#include "support/tensors.hpp"

namespace tensord::test {
namespace {

using Names = std::vector<std::string>;

std::string pool(std::string_view name, std::string_view capacity = "32MiB") {
  return cat("[pool.", name, "]\ncapacity = '", capacity, "'\n");
}

class ChangedConfig : public testing::Test {
 protected:
  ChangedConfig() {
    client.put("a", filled(client, 8 * kMiB, 'a', {.pool = "first"}));
    client.put("b", filled(client, 8 * kMiB, 'b', {.pool = "second"}));
  }

  void restart_with(const std::string& config) {
    daemon.folder().write("tensord.toml", config);
    daemon.restart();
  }
  void expect_both_names() {
    for (const Client& reader : {client, daemon.connect()}) {
      EXPECT_TRUE(is_filled(reader.get("a").tensor(), 'a'));
      EXPECT_TRUE(is_filled(reader.get("b").tensor(), 'b'));
    }
  }
  [[nodiscard]] Names pool_names() const {
    Names names;
    for (const PoolInfo& info : daemon.connect().pools()) names.push_back(info.name);
    return names;
  }

  Daemon daemon{pool("first") + pool("second")};
  Client client = daemon.connect();
};

TEST_F(ChangedConfig, ChildrenThatWereForkedDuringTheRestartLearnOfAnAddedPool) {
  const Tensor held = client.get("a").tensor();
  const ServingProcess serving = daemon.process();
  serving.stop();
  std::vector<Process> children;
  for (int count = 0; count < 20; ++count) {
    children.emplace_back([&](const Line& parent) {
      parent.receive();
      EXPECT_EQ(client.get("c").tensor().pool(), "third");
    });
  }
  daemon.folder().write("tensord.toml", pool("first") + pool("second") + pool("third"));
  daemon.crash(serving.pid());
  daemon.await_successor_of(serving.pid());
  daemon.connect().put("c", zeros({1}, DType::uint8), {.placement = {.pool = "third"}});
  for (Process& child : children) {
    child.send();
    EXPECT_EQ(child.wait(), 0);
  }
}

TEST_F(ChangedConfig, AddedAndReorderedPoolsWorkForOldClientsToo) {
  restart_with(pool("third") + pool("second") + pool("first"));
  EXPECT_EQ(allocate(client, 100, {.pool = "third"}).pool(), "third");
  const Client other = daemon.connect();
  other.put("c", filled(other, 100, 'c', {.pool = "third"}));
  EXPECT_TRUE(is_filled(client.get("c").tensor(), 'c'));
  expect_both_names();
  EXPECT_EQ(other.get("a").tensor().pool(), "first");
  EXPECT_EQ(client.get("b").tensor().pool(), "second");
}

TEST_F(ChangedConfig, ShrunkPoolKeepsWhatItHasAndTakesNoMore) {
  allocate(client, 16 * kMiB, {.pool = "first"});
  client.trim("second");
  restart_with(pool("first", "6MiB") + pool("second"));
  expect_both_names();
  const Client other = daemon.connect();
  EXPECT_ERROR(out_of_memory, "capacity of 6 MiB", allocate(other, 2 * kMiB, {.pool = "first"}));
  client.remove("a");
  EXPECT_EQ(allocate(other, 4 * kMiB, {.pool = "first", .timeout = kForever}).nbytes(), 4 * kMiB);
  EXPECT_LE(other.pools().at(0).reserved_bytes, 6 * kMiB);
}

TEST_F(ChangedConfig, RemovedPoolStaysUntilItIsEmpty) {
  restart_with(pool("second"));
  EXPECT_TRUE(contains(daemon.log(), "'first' of shm is no longer in the config"));
  expect_both_names();
  EXPECT_EQ(pool_names(), (Names{"first (removed)", "second"}));
  for (const Client& writer : {client, daemon.connect()}) {
    EXPECT_EQ(allocate(writer, 100).pool(), "second");
    EXPECT_ERROR(not_found, "first", allocate(writer, 100, {.pool = "first"}));
  }
  client.remove("a");
  EXPECT_TRUE(eventually([&] { return pool_names() == Names{"second"}; }));
}

TEST_F(ChangedConfig, RemovedPoolCanComeBack) {
  restart_with(pool("second"));
  restart_with(pool("second") + pool("first"));
  expect_both_names();
  EXPECT_EQ(allocate(client, 100, {.pool = "first"}).pool(), "first");
}

TEST_F(ChangedConfig, EmptyDaemonTakesTheConfigAsItIsAndRevisionsStillRise) {
  const std::uint64_t revision = client.get("b").revision();
  for (const char* name : {"a", "b"}) client.remove(name);
  client.trim();
  client.close();
  EXPECT_TRUE(eventually([&] { return daemon.connect().status().clients == 0; }));
  // The daemon may not have seen the last of those clients end.
  EXPECT_TRUE(eventually([&] {
    restart_with(pool("third") + pool("second"));
    daemon.restart();
    return pool_names() == Names{"third", "second"};
  }));
  const Client other = daemon.connect();
  EXPECT_GT(other.put("c", filled(other, 1, 'c')), revision);
}

TEST_F(ChangedConfig, BadOrMissingFileLeavesTheOldOneInForce) {
  restart_with(pool("first") + pool("second") + pool("third"));
  restart_with("[pool.first]\ncapasity = '1MiB'\n");
  EXPECT_TRUE(contains(daemon.log(), "capasity"));
  EXPECT_TRUE(contains(daemon.log(), "stays in force"));
  std::filesystem::remove(daemon.folder() / "tensord.toml");
  daemon.restart();
  EXPECT_EQ(pool_names(), (Names{"first", "second", "third"}));
  expect_both_names();
}

}  // namespace
}  // namespace tensord::test
