// What a process holds, by name and revision.

#include "support/tensors.hpp"
#include "support/users.hpp"

namespace tensord::test {
namespace {

class Holdings : public testing::Test {
 protected:
  using Rows = std::vector<std::tuple<std::string, std::uint64_t, bool, std::uint64_t, std::uint64_t>>;

  static Rows rows(const Client& asker, pid_t pid = ::getpid()) {
    Rows all;
    for (const HoldingInfo& info : asker.holdings(pid))
      all.emplace_back(info.name, info.revision, info.current, info.buffers, info.held_bytes / kKiB);
    return all;
  }
  [[nodiscard]] Tensor kibibytes(std::uint64_t count) const { return allocate(client, count * kKiB); }

  Daemon daemon{pool_config("64MiB", "readers = [60001]\n[pool.open]\ncapacity = '8MiB'\nwriters = [60002]")};
  Client client = daemon.connect();
  Client other = daemon.connect();
};

TEST_F(Holdings, NameOutdatedRevisionsTooAndOutlastARestart) {
  const std::uint64_t first = client.put("model", kibibytes(64));
  const Value old = other.get("model");
  const std::uint64_t second = client.put("model", Bundle{{"a", kibibytes(16)}, {"b", kibibytes(16)}});
  const std::array twice{other.get("model"), client.get("model")};
  const std::uint64_t third = client.put("removed", kibibytes(8));
  const Value orphan = other.get("removed");
  client.remove("removed");
  client.put("not held", kibibytes(128));
  const Tensor own = kibibytes(4);
  kibibytes(256).close();

  const Rows expected{{"model", first, false, 1, 64},
                      {"model", second, true, 2, 32},
                      {"removed", third, false, 1, 8},
                      {"", 0, false, 1, 4}};
  EXPECT_EQ(rows(client), expected);
  const std::vector<HoldingInfo> before = client.holdings(::getpid());
  EXPECT_GT(before.front().age, before.back().age);
  // The second reads a snapshot.
  for (int restart = 0; restart < 2; ++restart) daemon.restart();
  EXPECT_EQ(rows(client), expected);
  const std::vector<HoldingInfo> after = client.holdings(::getpid());
  EXPECT_NEAR(after.front().age - after.back().age, before.front().age - before.back().age, 1e-6);
  EXPECT_EQ(rows(client, daemon.pid()), Rows());
  EXPECT_ERROR(invalid_argument, "pid", client.holdings(0));
}

TEST_F(Holdings, CountOnlyWhatAPatchHasReplacedAsOutdated) {
  const std::uint64_t first = client.put("model", Bundle{{"body", kibibytes(64)}, {"head", kibibytes(4)}});
  const Value model = other.get("model");
  const std::uint64_t second = client.patch("model", {{"head", kibibytes(4)}});
  EXPECT_EQ(rows(client), (Rows{{"model", second, true, 1, 64}, {"model", first, false, 1, 4}}));
}

TEST_F(Holdings, HaveNoNameForAReclaimedBufferOrAMessage) {
  const Tensor tensor = kibibytes(4);
  client.put("name", tensor);
  client.remove("name");
  tensor.reclaim(kPatient);
  const Receiver receiver = other.receiver("channel");
  const Sender sender = client.sender("channel");
  sender.send(kibibytes(8));
  const Message message = receiver.recv();
  EXPECT_EQ(rows(client), (Rows{{"", 0, false, 2, 12}}));
}

TEST_F(Holdings, AreListedWholeOverManyPages) {
  std::vector<std::pair<std::string, Value>> values;
  values.reserve(2500);
  for (int number = 0; number < 2500; ++number) values.emplace_back(cat(number), kibibytes(1));
  client.put_many(values);
  values.erase(values.begin() + 10, values.begin() + 1300);
  EXPECT_EQ(rows(other).size(), values.size());
}

TEST_F(Holdings, ShowOtherUsersOnlyWhatLiesInPoolsThatTheyMayWrite) {
  if (!can_become(60001)) GTEST_SKIP() << "this process may not become another user";
  const Tensor open = allocate(client, kKiB, {.pool = "open"});
  const Bundle mixed{{"open", open}, {"closed", kibibytes(4)}};
  client.put("mixed", mixed);
  for (const bool is_removed : {false, true}) {
    if (is_removed) client.remove("mixed");
    EXPECT_EQ(rows(as_user(60001, [&] { return daemon.connect(); })), Rows());
    EXPECT_EQ(rows(as_user(60002, [&] { return daemon.connect(); })), (Rows{{"", 0, false, 1, 1}}));
  }
}

}  // namespace
}  // namespace tensord::test
