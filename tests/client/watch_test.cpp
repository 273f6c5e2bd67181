// Following the names under a prefix.

#include <future>
#include <random>
#include <thread>

#include "support/tensors.hpp"

namespace tensord::test {
namespace {

class Watches : public testing::Test {
 protected:
  using View = std::map<std::string, std::uint64_t>;

  std::uint64_t put(const std::string& name, const PutOptions& options = {}) const {
    return client.put(name, byte, options);
  }
  void put_many(const std::string& stem, int count) const {
    std::vector<std::pair<std::string, Value>> values;
    values.reserve(count);
    for (int number = 0; number < count; ++number) values.emplace_back(cat(stem, number), byte);
    client.put_many(values);
  }
  [[nodiscard]] View truth() const {
    View view;
    for (const NameInfo& info : client.list()) view[info.name] = info.revision;
    return view;
  }
  // Takes events until the watch is up to date. Each must be news.
  static void follow(const Watch& watch, View& view) {
    try {
      while (true) {
        const NameEvent event = watch.recv(Seconds(0));
        EXPECT_TRUE(event.removed ? view[event.name] == event.revision : view[event.name] < event.revision);
        view[event.name] = event.revision;
        if (event.removed) view.erase(event.name);
      }
    } catch (const Error& error) {
      if (error.code() != Code::timeout) throw;
    }
  }

  Daemon daemon{pool_config("8MiB")};
  Client client = daemon.connect();
  Client other = daemon.connect();
  Tensor byte = filled(client, 1, 'b');
};

TEST_F(Watches, GiveTheNamesThatExistAndThenTheirChanges) {
  const std::uint64_t second = put("lora/b");
  const std::uint64_t first = put("lora/a");
  put("other");
  const Watch watch = other.watch("lora/");
  const std::uint64_t later = put("lora/a");
  for (const NameEvent& expected : {NameEvent{"lora/a", first}, NameEvent{"lora/b", second}}) {
    EXPECT_FALSE(watch.synced());
    EXPECT_EQ(watch.recv(), expected);
  }
  EXPECT_TRUE(watch.synced());
  EXPECT_EQ(watch.recv(), (NameEvent{"lora/a", later}));
  put("other");
  EXPECT_ERROR(timeout, "no name under 'lora/'", watch.recv(kBrief));

  auto next = std::async(std::launch::async, [&] { return watch.recv(kPatient); });
  ASSERT_TRUE(comes_to_wait(client, 1));
  client.remove("lora/b");
  EXPECT_EQ(next.get(), (NameEvent{"lora/b", second, true}));
}

TEST_F(Watches, AreSyncedWithTheLastEventOfTheListingWhereverAPageEnds) {
  for (const int count : {0, 1, 512, 513}) {
    const std::string prefix = cat(count, "/");
    put_many(prefix, count);
    const Watch watch = other.watch(prefix);
    int events = 0;
    for (; !watch.synced(); ++events) watch.recv(Seconds(0));
    EXPECT_EQ(events, count);
  }
}

TEST_F(Watches, ReportExpiryAndEvictionAsRemovals) {
  const std::uint64_t cached = client.put("cached", filled(client, 6 * kMiB, 'c'), {.evictable = true});
  const Watch watch = other.watch();
  watch.recv();
  const Tensor room = allocate(client, 6 * kMiB);
  EXPECT_EQ(watch.recv(kPatient), (NameEvent{"cached", cached, true}));

  // It may expire before the watch has heard of it, so it replaces one that has been reported.
  put("brief");
  watch.recv();
  put("brief", {.ttl = kBrief});
  while (!watch.recv(kPatient).removed) {
  }
  EXPECT_FALSE(client.contains("brief"));
}

TEST_F(Watches, EndUpAtTheTrueStateThroughRestarts) {
  put_many("", 1200);
  const Watch watch = other.watch();
  View view;
  std::mt19937 random(1);  // NOLINT(cert-*)
  for (int round = 0; round < 6; ++round) {
    if (round % 3 == 1) daemon.restart();
    for (int change = 0; change < 100; ++change) {
      const std::string name = cat(random() % 1500);
      random() % 2 == 0 ? put(name) : client.remove_many({name});
    }
    // The first and the last of a listing.
    for (const char* name : {"!", "~"}) round % 2 == 0 ? put(name) : client.remove_many({name});
    if (round % 3 == 2) daemon.crash();
    follow(watch, view);
    ASSERT_TRUE(view == truth()) << round;
  }
}

TEST_F(Watches, EndUpAtTheTrueStateAfterFallingFarBehind) {
  put("gone");
  const Watch watch = other.watch();
  View view;
  follow(watch, view);
  client.remove("gone");
  put_many(std::string(1000, 'n'), 8000);
  follow(watch, view);
  EXPECT_TRUE(view == truth());
}

TEST_F(Watches, AWaitOutlastsARestartButNotAFullStop) {
  const Watch watch = other.watch();
  auto next = std::async(std::launch::async, [&] { return watch.recv(kPatient); });
  ASSERT_TRUE(comes_to_wait(client, 1));
  daemon.restart();
  const std::uint64_t revision = put("a");
  EXPECT_EQ(next.get(), (NameEvent{"a", revision}));

  next = std::async(std::launch::async, [&] { return watch.recv(kPatient); });
  ASSERT_TRUE(comes_to_wait(client, 1));
  daemon.kill();
  EXPECT_ERROR(unavailable, "daemon", next.get());
  daemon.start();
  EXPECT_TRUE(other.watch().synced());
  EXPECT_ERROR(unavailable, "daemon", watch.recv(Seconds(0)));
}

TEST_F(Watches, GiveEachEventToOneOfSeveralThreadsUntilTheyAreClosed) {
  constexpr int kNames = 300;
  Watch watch = other.watch();
  std::atomic<int> events = 0;
  const auto count_events = [&] {
    while (!watch.recv(kPatient).removed) ++events;
  };
  std::array<std::jthread, 3> readers;
  for (std::jthread& reader : readers)
    reader = std::jthread([&] { EXPECT_ERROR(closed, "is closed", count_events()); });
  for (int name = 0; name < kNames; ++name) {
    put(cat(name));
    if (name == kNames / 2) daemon.restart();
  }
  EXPECT_TRUE(eventually([&] { return events >= kNames; }) && comes_to_wait(client, readers.size()));
  watch.close();
  for (std::jthread& reader : readers) reader.join();
  EXPECT_EQ(events, kNames);
}

TEST_F(Watches, StayWithTheParentOfAForkAndEndWithTheirClient) {
  Watch watch = other.watch();
  Process child([&](const Line&) {
    EXPECT_ERROR(closed, "parent of a fork", watch.recv());
    watch.close();
  });
  EXPECT_EQ(child.wait(), 0);
  put_many("", 2);
  EXPECT_EQ(watch.recv().name, "0");
  other.close();
  EXPECT_ERROR(closed, "is closed", watch.recv());
  EXPECT_ERROR(closed, "empty", Watch().recv());
}

}  // namespace
}  // namespace tensord::test
