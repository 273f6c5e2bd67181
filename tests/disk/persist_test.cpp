#include <tensord/tensord.h>

#include <random>

#include "disk/fixture.hpp"
#include "support/users.hpp"

namespace tensord::test {
namespace {

Tensor noise(const Client& client, std::uint64_t bytes) {
  Tensor tensor = allocate(client, bytes);
  std::mt19937 random(bytes);
  // A pattern whose length no offset in a file is a multiple of.
  std::string pattern(4099, '\0');
  for (char& byte : pattern) byte = static_cast<char>(random());
  for (std::uint64_t at = 0; at < bytes; at += pattern.size())
    pattern.copy(static_cast<char*>(tensor.mutable_raw_data()) + at, bytes - at);
  return tensor;
}

TEST(Persist, SurvivesAFullStopWithAllThatDescribesIt) {
  DiskDaemon disk("64MiB");
  const std::string name = "../a/ünï 'x'; --";
  std::vector<Bundle::Entry> entries;
  std::vector<std::string> expected;
  for (const std::uint64_t bytes : {0UL, 1UL, 4096UL, 300 * kKiB + 1, 17 * kMiB + 5}) {
    entries.emplace_back(cat(bytes), noise(disk.client, bytes));
    expected.emplace_back(bytes_of(entries.back().second));
  }
  const std::uint64_t revision = disk.client.put(name, Bundle(std::exchange(entries, {})),
                                                 {.meta = {{"step", "7"}}, .ttl = Seconds(1000)}, Persist::yes);
  const NameDetails before = disk.client.details(name);
  EXPECT_TRUE(before.resident && before.persistent && !before.evictable);

  disk.stop_and_start();
  const NameDetails after = disk.client.details(name);
  EXPECT_TRUE(!after.resident && after.persistent);
  EXPECT_EQ(std::tie(after.revision, after.nbytes, after.tensors, after.owner),
            std::tie(revision, before.nbytes, before.tensors, before.owner));
  EXPECT_TRUE(after.ttl < before.ttl && after.age > before.age);
  EXPECT_EQ(disk.client.names(), std::vector{name});
  EXPECT_EQ(disk.client.contains_many({name}), std::vector{true});
  EXPECT_EQ(disk.metric("disk_reads_total"), 0U);

  const Value value = disk.client.get(name);
  EXPECT_EQ(value.meta(), (Meta{{"step", "7"}}));
  for (const std::string& bytes : expected)
    EXPECT_TRUE(bytes_of(value.bundle()[cat(bytes.size())]) == bytes) << bytes.size();
  EXPECT_GT(disk.persist("next", 1, 'n'), revision);
}

TEST(Persist, EndsWithARemovalAPlainPutOrItsTimeAndLeavesNoFile) {
  DiskDaemon disk;
  for (const char* name : {"removed", "plain", "again", "many"}) disk.persist(name, 100, 'o');
  disk.persist("brief", 100, 'o', {.ttl = Seconds(0.2)});
  disk.client.remove("removed");
  EXPECT_EQ(disk.client.remove_many({"missing", "many", "many"}), 1U);
  disk.client.put("plain", filled(disk.client, 100, 'n'));
  EXPECT_FALSE(disk.client.details("plain").persistent);
  disk.persist("again", 100, 'n');

  disk.stop_and_start();
  EXPECT_TRUE(eventually([&] { return disk.client.names() == std::vector<std::string>{"again"}; }));
  EXPECT_TRUE(disk.holds("again", 'n'));
  EXPECT_TRUE(eventually(
      [&] { return std::distance(std::filesystem::directory_iterator(disk.folder() + "/values"), {}) == 1; }));
}

TEST(Persist, OfABatchAndOfAValueThatIsThereAlready) {
  DiskDaemon disk;
  disk.client.put_many(
      {{"a", filled(disk.client, 10, 'x')}, {"b", filled(disk.client, 10, 'b')}, {"a", filled(disk.client, 10, 'a')}},
      {}, Persist::yes);
  const std::uint64_t revision = disk.cache("c", 10, 'c');
  const auto make = [&] { return filled(disk.client, 10, 'd'); };
  EXPECT_EQ(disk.client.get_or_put("c", make, {}, Persist::yes).revision(), revision);
  disk.client.get_or_put("d", make, {}, Persist::yes);

  disk.stop_and_start();
  const std::vector<std::optional<Value>> values = disk.client.get_many({"a", "b", "z", "c", "d"});
  EXPECT_FALSE(values.at(2));
  for (const auto& [index, byte] : {std::pair(0, 'a'), {1, 'b'}, {3, 'c'}, {4, 'd'}})
    EXPECT_TRUE(is_filled(values.at(index).value().tensor(), byte));
  EXPECT_ERROR(already_exists, "exists", disk.persist("a", 1, 'z', {.replace = false}));
}

TEST(Persist, OfABatchStopsAtTheLimitOnNames) {
  const DiskDaemon disk("16MiB", "[limits]\nnames = 3");
  std::vector<std::pair<std::string, Value>> batch;
  for (const char* name : {"a", "b", "c", "d", "e"}) batch.emplace_back(name, filled(disk.client, 1, 'x'));
  EXPECT_ERROR(out_of_memory, "limits.names", disk.client.put_many(batch, {}, Persist::yes));
  EXPECT_EQ(disk.client.names(), (std::vector<std::string>{"a", "b", "c"}));
}

TEST(Persist, FromC) {
  DiskDaemon disk;
  const std::string socket = disk.daemon.socket();
  const std::string file = disk.volume / "value.npy";
  save(filled(disk.client, 3, 'v'), file);
  tensord_connect_options options = TENSORD_CONNECT_OPTIONS_INIT;
  options.socket = socket.c_str();
  tensord_client* client = nullptr;
  tensord_value* loaded = nullptr;
  tensord_value* made = nullptr;
  const char* many = "many";
  const auto make = [](void* context, tensord_value** value) {
    return tensord_client_get(static_cast<tensord_client*>(context), "put", nullptr, value);
  };
  ASSERT_EQ(tensord_connect(&options, &client), TENSORD_OK);
  EXPECT_EQ(tensord_client_load_persistent(client, "loaded", file.c_str(), nullptr, &loaded), TENSORD_OK);
  EXPECT_EQ(tensord_client_put_persistent(client, "put", loaded, nullptr, nullptr), TENSORD_OK);
  EXPECT_EQ(tensord_client_put_many_persistent(client, &many, &loaded, 1, nullptr, nullptr), TENSORD_OK);
  EXPECT_EQ(tensord_client_get_or_put_persistent(client, "made", make, client, nullptr, &made), TENSORD_OK);
  for (tensord_value* value : {loaded, made}) tensord_value_close(value);

  disk.stop_and_start();
  EXPECT_TRUE(disk.holds("made", 'v'));
  tensord_name_details* one = nullptr;
  tensord_name_details** all = nullptr;
  std::size_t count = 0;
  ASSERT_EQ(tensord_client_details(client, "made", &one), TENSORD_OK);
  ASSERT_EQ(tensord_client_list_details(client, nullptr, &all, &count), TENSORD_OK);
  EXPECT_TRUE(one->resident && one->persistent && one->info->nbytes == 3);
  ASSERT_EQ(count, 4U);
  EXPECT_TRUE(!all[3]->resident && all[3]->persistent && all[3]->info->name == std::string("put"));
  tensord_free(one);
  tensord_free(static_cast<void*>(all));
  tensord_client_close(client);
}

TEST(Persist, IsRefusedWithItsReason) {
  DiskDaemon disk("16MiB", "disk_capacity = '1MiB'\n[pool.other]\ncapacity = '4MiB'");
  EXPECT_ERROR(invalid_argument, "cannot be writable", disk.persist("a", 1, 'a', {.writable = true}));
  EXPECT_ERROR(invalid_argument, "cannot be evictable", disk.persist("a", 1, 'a', {.evictable = true}));
  EXPECT_ERROR(unsupported, "pool 'other' has no disk to keep a name on; give it the key disk",
               disk.persist("a", 1, 'a', {.placement = {.pool = "other"}}));
  const Bundle spread({{"x", filled(disk.client, 1, 'x')}, {"y", filled(disk.client, 1, 'y', {.pool = "other"})}});
  EXPECT_ERROR(unsupported, "several pools", disk.client.put("a", spread, {}, Persist::yes));

  disk.persist("a", 600 * kKiB, 'a');
  EXPECT_ERROR(out_of_memory, "its disk_capacity is 1 MiB", disk.persist("b", 600 * kKiB, 'b'));
  disk.persist("a", 700 * kKiB, 'c');
  EXPECT_EQ(disk.client.names(), std::vector<std::string>{"a"});
}

TEST(Persist, LeavesMemoryForRoomAndSaysSoWhenItCannotComeBack) {
  DiskDaemon disk("8MiB");
  disk.persist("a", 6 * kMiB, 'a');
  {
    const Tensor in_the_way = allocate(disk.client, 6 * kMiB);
    EXPECT_FALSE(disk.client.details("a").resident);
    EXPECT_ERROR(out_of_memory, "cannot bring 'a' back", disk.client.get("a"));
    EXPECT_ERROR(out_of_memory, "has no room", disk.client.get("a", {.timeout = kBrief}));
    EXPECT_ERROR(out_of_memory, "has no room", disk.client.get_many({"a"}));
  }
  const Value held = disk.client.get("a");
  EXPECT_TRUE(is_filled(held.tensor(), 'a'));
  EXPECT_ERROR(out_of_memory, "it is full", allocate(disk.client, 6 * kMiB));
}

TEST(Persist, KeepsItsOwnerItsQuotaAndThePoolsRights) {
  constexpr uid_t kOwner = 61001;
  constexpr uid_t kOther = 61002;
  constexpr uid_t kStranger = 61003;
  if (!can_become(kOwner)) GTEST_SKIP() << "it needs to become other users";
  DiskDaemon disk("16MiB", cat("disk_quota = '1MiB'\nwriters = [", kOwner, ", ", kOther,
                               "]\n[pool.open]\ncapacity = '1MiB'\nreaders = '*'"));
  const auto connect_as = [&](uid_t user) { return as_user(user, [&] { return disk.daemon.connect(); }); };
  const auto persist = [](const Client& client, const char* name) {
    client.put(name, filled(client, 600 * kKiB, 'p'), {}, Persist::yes);
  };
  persist(connect_as(kOwner), "mine");
  disk.stop_and_start();

  EXPECT_ERROR(out_of_memory, "disk_quota of 1 MiB", persist(connect_as(kOwner), "more"));
  EXPECT_ERROR(permission_denied, "belongs to another user", connect_as(kOther).remove("mine"));
  EXPECT_ERROR(permission_denied, "may not read", connect_as(kStranger).get("mine"));
  EXPECT_TRUE(connect_as(kStranger).names().empty());
  EXPECT_TRUE(is_filled(connect_as(kOther).get("mine").tensor(), 'p'));
  EXPECT_TRUE(contains(disk.client.metrics(), cat("memory=\"shm\",uid=\"", kOwner, "\"} 614400")));
  for (const auto& entry : std::filesystem::recursive_directory_iterator(disk.folder()))
    EXPECT_EQ(static_cast<int>(entry.status().permissions()) & 077, 0) << entry.path();
}

TEST(Spill, MovesEvictableNamesToTheDiskUntilThatIsFullToo) {
  DiskDaemon disk("8MiB", "disk_capacity = '13MiB'");
  for (char byte = 'a'; byte <= 'l'; ++byte) disk.cache({byte}, 2 * kMiB, byte);
  std::string places;
  for (const NameDetails& name : disk.client.list_details()) places += name.resident ? "m" : name.name;
  EXPECT_EQ(places, "cdefghmmmm");
  EXPECT_EQ(disk.client.status().names, 10U);
  EXPECT_TRUE(disk.holds("h", 'h'));

  disk.cache("g", 1, 'x');
  disk.daemon.restart();
  EXPECT_TRUE(disk.holds("f", 'f'));
  disk.stop_and_start();
  EXPECT_TRUE(disk.holds("h", 'h'));
  EXPECT_TRUE(disk.client.details("h").evictable);
  EXPECT_FALSE(disk.client.contains("g"));
}

TEST(Spill, GivesWayToPersistentNames) {
  DiskDaemon disk("4MiB", "disk_capacity = '5MiB'");
  for (const char byte : {'a', 'b', 'c', 'd'}) disk.cache({byte}, 2 * kMiB, byte);
  disk.client.remove_many({"c", "d"});
  disk.persist("p", 4 * kMiB, 'p');
  EXPECT_EQ(disk.client.names(), std::vector<std::string>{"p"});
}

TEST(DefaultDisk, IsMadeByTheFirstPersistKeepsNoDaemonAliveAndIsReachedByTensorctl) {
  const TempDir home;
  const std::vector<std::string> environment{"TENSORD_SOCKET", "XDG_RUNTIME_DIR=" + home.path(),
                                             "XDG_STATE_HOME=" + home / "state"};
  const auto tensorctl = [&](std::vector<std::string> words) {
    words.insert(words.begin(), program("tensorctl"));
    const Outcome outcome = run(words, environment);
    return outcome.out + outcome.err;
  };
  save(wrap("value", {5}, DType::uint8), home / "value.npy");
  tensorctl({"put", "plain", home / "value.npy", "--evictable"});
  EXPECT_FALSE(std::filesystem::exists(home / "state/tensord/names"));
  EXPECT_TRUE(contains(tensorctl({"put", "kept", home / "value.npy", "--persist"}), "Stored"));
  tensorctl({"rm", "plain"});
  EXPECT_TRUE(contains(tensorctl({"stop"}), "Stopped"));

  EXPECT_TRUE(contains(tensorctl({"ls"}), "disk, persistent"));
  EXPECT_TRUE(contains(tensorctl({"show", "kept"}), "once a get has brought it back"));
  EXPECT_TRUE(contains(tensorctl({"--json", "show", "kept"}), "\"entries\": null"));
  tensorctl({"get", "kept", home / "back.npy"});
  EXPECT_EQ(read_file(home / "back.npy"), read_file(home / "value.npy"));
  EXPECT_TRUE(contains(tensorctl({"stop"}), "Stopped"));

  const std::string socket = home / "tensord/tensord.sock";
  Process daemon({program("tensord"), "--socket", socket, "--idle-exit", "0.5"}, home / "log",
                 [&] { ::setenv("XDG_STATE_HOME", (home / "state").c_str(), 1); });
  EXPECT_EQ(bytes_of(connect({.socket = socket, .timeout = kPatient}).get("kept").tensor()), "value");
  EXPECT_EQ(daemon.wait(), 0);
}

}  // namespace
}  // namespace tensord::test
