#include "service/fixture.hpp"

namespace tensord::test {
namespace {

class Reload : public SharedDaemon {
 protected:
  // Returns what the daemon logs about it.
  std::string reload(const std::string& text) {
    const std::size_t before = daemon->log().size();
    daemon->folder().write("tensord.toml", text);
    daemon->keeper().signal(SIGHUP);
    const auto news = [&] { return daemon->log().substr(before); };
    EXPECT_TRUE(eventually([&] { return contains(news(), "reloaded") || contains(news(), "stays in force"); }));
    return news();
  }
};

TEST_F(Reload, ChangesRightsQuotasAndLimitsUnderRunningClients) {
  start("quota = '4MiB'");
  const Client alice = connect_as(kAlice);
  const Client carol = connect_as(kCarol);
  alice.put("name", filled(alice, 4 * kMiB, 'n'));
  const Tensor kept = carol.get("name").tensor();
  Process waiting([&](const Line&) { allocate(connect_as(kAlice), 4 * kMiB, {.timeout = kForever}); });
  ASSERT_TRUE(eventually([&] { return alice.status().waiting == 1; }));

  const std::string keys = cat("writers = [", kAlice, ", ", kCarol + 1, "]\nquota = '8MiB'\n[limits]\nnames = 1");
  EXPECT_TRUE(contains(reload(pool_config("32MiB", keys)), "reloaded"));
  EXPECT_EQ(waiting.wait(), 0);
  EXPECT_EQ(alice.pools().at(0).capacity_bytes, 32 * kMiB);
  EXPECT_ERROR(out_of_memory, "limits.names", alice.put("second", allocate(alice, 1)));
  EXPECT_ERROR(permission_denied, "readers", carol.get("name"));
  EXPECT_TRUE(is_filled(kept, 'n'));
  EXPECT_ERROR(permission_denied, "no right", connect_as(kBob));
  EXPECT_TRUE(works(kCarol + 1));
}

TEST_F(Reload, ABadFileLeavesAllOfTheOldOneInForce) {
  start();
  const std::string smaller = pool_config("2MiB");
  for (const auto& [text, words] : std::vector<std::pair<std::string, std::string>>{
           {smaller + "\nquoat = 1", "unknown key; did you mean 'quota'?"},
           {smaller + "\nbacking = 'posix'", "the memory of pool 'default' cannot change while the daemon runs"},
           {smaller + "\n[pool.more]", "pool 'more' cannot be added while the daemon runs"},
           {"[pool.other]", "pool 'default' cannot be removed"},
           {"metrics = 0\n" + smaller, "metrics cannot change"},
           {"socket = '/elsewhere'\n" + smaller,
            "socket cannot change while the daemon runs; undo that, or stop the daemon"}}) {
    const std::string news = reload(text);
    EXPECT_TRUE(contains(news, "the old config stays in force"));
    EXPECT_TRUE(contains(news, words));
    EXPECT_EQ(daemon->pool().capacity_bytes, 64 * kMiB);
  }
  EXPECT_TRUE(works(kAlice));
  EXPECT_TRUE(contains(reload(smaller), "reloaded"));
}

TEST_F(Reload, NamingTheFirstPoolIsRefusedBecauseTheNextRestartWouldDropThoseOfDevices) {
  daemon.emplace("");
  EXPECT_TRUE(contains(reload(pool_config("2MiB")), "only if it names no pool"));
  EXPECT_NE(daemon->pool().capacity_bytes, 2 * kMiB);
}

}  // namespace
}  // namespace tensord::test
