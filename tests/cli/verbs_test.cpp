#include <pwd.h>
#include <sys/prctl.h>

#include <nlohmann/json.hpp>

#include "base/sizes.hpp"
#include "cli/fixture.hpp"

namespace tensord::test {
namespace {

using Json = nlohmann::json;

class Verbs : public CliTest {
 protected:
  Json json(Words words) const {
    words.insert(words.begin(), "--json");
    return Json::parse(output(words));
  }

  // A process that holds the name until it is destroyed.
  [[nodiscard]] Process holder(const std::string& name, const char* command) const {
    Process process([&](const Line& parent) {
      ::prctl(PR_SET_NAME, command);
      const Value held = daemon_.connect().get(name);
      parent.send("holding");
      parent.receive();
    });
    EXPECT_EQ(process.receive(), "holding");
    return process;
  }
};

Json column(const Json& records, const char* field) {
  Json values = Json::array();
  for (const Json& record : records) values.push_back(record.at(field));
  return values;
}

Json without_age(Json record) {
  EXPECT_GE(record.at("age"), 0);
  record.erase("age");
  return record;
}

std::string user_name() {
  const passwd* user = ::getpwuid(::getuid());
  return user != nullptr ? user->pw_name : cat(::getuid());
}

TEST_F(Verbs, StatusNamesTheServingProcess) {
  client_.put("a", matrix());
  static_cast<void>(client_.share(matrix()));
  const Json status = json({"status"});
  EXPECT_EQ(status.size(), 9U);
  EXPECT_EQ(status.at("pid"), daemon_.process().pid());
  EXPECT_EQ(status.at("version"), version());
  EXPECT_EQ(status.at("socket"), daemon_.socket());
  EXPECT_GT(status.at("uptime"), 0);
  EXPECT_EQ(status.at("clients"), 1);
  EXPECT_EQ(status.at("names"), 1);
  EXPECT_EQ(status.at("tickets"), 1);
  EXPECT_EQ(status.at("waiting"), 0);
  EXPECT_GE(status.at("requests"), 2);
  EXPECT_TRUE(contains(output({"status"}), cat("pid       ", daemon_.process().pid(), "\nversion   ", version())));
}

TEST_F(Verbs, PoolsHasTheLibrarysFigures) {
  for (int round = 0; round < 3; ++round) static_cast<void>(client_.empty({8 << 20}, DType::uint8));
  const Tensor held = client_.empty({4 << 20}, DType::uint8);
  const PoolInfo pool = client_.pools().at(0);

  const Json pools = json({"pools"});
  EXPECT_EQ(column(pools, "name"), Json({"default", "small", "spare"}));
  EXPECT_EQ(pools.at(0), Json({{"name", "default"},
                               {"memory", "shm"},
                               {"capacity_bytes", kGiB},
                               {"reserved_bytes", pool.reserved_bytes},
                               {"used_bytes", 4 * kMiB},
                               {"buffers", 1},
                               {"pooled_bytes", 4 * kMiB},
                               {"padding_bytes", pool.padding_bytes},
                               {"hits", 3},
                               {"misses", 1},
                               {"returned", pool.returned},
                               {"hit_ratio", 0.75}}));
  EXPECT_EQ(output({"pools"}),
            "POOL     MEMORY  CAPACITY  RESERVED   USED  POOLED  BUFFERS  HIT RATIO\n"
            "default  shm        1 GiB     8 MiB  4 MiB   4 MiB        1        75%\n"
            "small    shm        2 MiB       0 B    0 B     0 B        0          -\n"
            "spare    shm       64 MiB       0 B    0 B     0 B        0          -\n");
}

TEST_F(Verbs, LsListsNamesInOrderAndByPrefix) {
  EXPECT_EQ(json({"ls"}), Json::array());
  client_.put("models/b", Bundle{{"x", matrix()}, {"y", matrix()}});
  client_.put("other", zeros({}, DType::int64));
  const std::uint64_t revision = client_.put("models/a", matrix(), {.writable = true, .placement = {.pool = "spare"}});

  const Json names = json({"ls"});
  EXPECT_EQ(column(names, "name"), Json({"models/a", "models/b", "other"}));
  EXPECT_EQ(without_age(names.at(0)), Json({{"name", "models/a"},
                                            {"pool", "spare"},
                                            {"revision", revision},
                                            {"nbytes", client_.info("models/a").nbytes},
                                            {"tensors", 1},
                                            {"is_bundle", false},
                                            {"writable", true},
                                            {"dtype", "float32"},
                                            {"shape", {2, 3}},
                                            {"owner", ::getuid()},
                                            {"ttl", nullptr},
                                            {"evictable", false},
                                            {"persistent", false},
                                            {"resident", true}}));
  EXPECT_EQ(column(names, "dtype"), Json::parse(R"(["float32", null, "int64"])"));
  EXPECT_EQ(column(names, "shape"), Json::parse("[[2, 3], null, []]"));
  EXPECT_EQ(column(json({"ls", "models/"}), "name"), Json({"models/a", "models/b"}));

  const std::string table = output({"ls"});
  for (const std::string& part : Words{"float32 [2, 3]  spare", "2 tensors       default", "int64 []", user_name()}) {
    EXPECT_TRUE(contains(table, part));
  }
}

TEST_F(Verbs, ShowGivesMetaTensorsAndOnlyTheNamesHolders) {
  client_.put("model", Bundle{{"weight", matrix()}, {"step", zeros({}, DType::int64)}}, {.meta = {{"format", "pt"}}});
  client_.put("other", matrix());
  const Process bystander = holder("other", "bystander");
  EXPECT_EQ(json({"show", "model"}).at("holders"), Json::array());
  const Process worker = holder("model", "worker");

  const Json shown = json({"show", "model"});
  EXPECT_EQ(shown.at("name"), "model");
  EXPECT_EQ(shown.at("tensors"), 2);
  EXPECT_EQ(shown.at("meta"), Json::parse(R"({"format": "pt"})"));
  EXPECT_EQ(shown.at("entries"), Json::parse(R"([{"key": "weight", "dtype": "float32", "shape": [2, 3], "nbytes": 24},
                                                 {"key": "step", "dtype": "int64", "shape": [], "nbytes": 8}])"));
  EXPECT_EQ(column(shown.at("holders"), "pid"), Json::array({worker.pid()}));

  const std::string text = output({"show", "model"});
  EXPECT_TRUE(contains(text, "name      model\ncontent   2 tensors\n"));
  EXPECT_TRUE(contains(text, cat(worker.pid(), "  ", user_name())));
  EXPECT_TRUE(contains(text,
                       "\nMETA    VALUE\n"
                       "format  pt\n"
                       "\nTENSOR  DTYPE    SHAPE   SIZE\n"
                       "weight  float32  [2, 3]  24 B\n"
                       "step    int64    []       8 B\n"));
}

TEST_F(Verbs, ShowHandlesASingleTensorAnEmptyBundleAndAMissingName) {
  client_.put("one", matrix());
  client_.put("none", Bundle());
  EXPECT_EQ(json({"show", "one"}).at("entries"),
            Json::parse(R"([{"key": "", "dtype": "float32", "shape": [2, 3], "nbytes": 24}])"));
  EXPECT_EQ(json({"show", "one"}).at("meta"), Json::object());
  EXPECT_TRUE(contains(output({"show", "none"}), "content   0 tensors\n"));
  EXPECT_TRUE(refused(ctl({"--json", "show", "missing"}), 1, "'missing'"));
}

TEST_F(Verbs, ClientsListsTheOthersAndWhatTheyHold) {
  client_.put("big", zeros({4 << 20}, DType::uint8));
  const Process worker = holder("big", "worker");
  const Json clients = json({"clients"});
  ASSERT_EQ(column(clients, "pid"), Json({::getpid(), worker.pid()}));
  const ClientInfo expected = client_.clients().at(0);
  EXPECT_EQ(without_age(clients.at(1)), Json({{"id", expected.id},
                                              {"pid", worker.pid()},
                                              {"uid", ::getuid()},
                                              {"user", user_name()},
                                              {"command", expected.command},
                                              {"buffers", 1},
                                              {"held_bytes", 4 * kMiB},
                                              {"cached_bytes", 0}}));
  EXPECT_TRUE(contains(output({"clients"}), "1  4 MiB"));
}

TEST_F(Verbs, ClientsWithAPidListsTheRevisionsThatItHolds) {
  const std::uint64_t revision = client_.put("big", zeros({4 << 20}, DType::uint8));
  const Process worker = holder("big", "worker");
  const Words words{"clients", cat(worker.pid())};
  EXPECT_TRUE(contains(output(words), cat("\nbig   ", revision, "  current        1  4 MiB ")));
  client_.put("big", matrix());
  EXPECT_TRUE(contains(output(words), cat("\nbig   ", revision, "  outdated ")));
  EXPECT_EQ(
      without_age(json(words).at(0)),
      Json({{"name", "big"}, {"revision", revision}, {"current", false}, {"buffers", 1}, {"held_bytes", 4 * kMiB}}));

  EXPECT_EQ(json({"clients", cat(::getpid())}), Json::array());
  EXPECT_TRUE(refused(ctl({"clients", cat(daemon_.pid())}), 1, "no client that you may see has the pid"));
  for (const char* pid : {"0", "worker", "12x", "99999999999", ""})
    EXPECT_TRUE(refused(ctl({"clients", pid}), 2, "is not a process's number")) << pid;
}

TEST_F(Verbs, PutThenGetGivesTheSameFile) {
  const std::string original = checkpoint();
  const std::string stored = output({"put", "model", original});
  const Value value = client_.get("model");
  EXPECT_EQ(stored, cat("Stored 'model': 2 tensors, 4 MiB, revision ", value.revision(), "\n"));
  EXPECT_EQ(value["bias"].values<float>()[5], 5);

  const std::string copy = files_ / "copy.safetensors";
  EXPECT_EQ(json({"get", "model", copy}), Json({{"name", "model"},
                                                {"file", copy},
                                                {"revision", value.revision()},
                                                {"tensors", 2},
                                                {"nbytes", 4 * kMiB + 24}}));
  EXPECT_TRUE(read_file(copy) == read_file(original));
}

TEST_F(Verbs, PutAlwaysReplacesAndTakesAPool) {
  const std::uint64_t first = client_.put("m", matrix());
  save(matrix(10), files_ / "m.npy");
  const Json second = json({"put", "m", files_ / "m.npy"});
  const Json third = json({"put", "m", files_ / "m.npy", "--pool", "spare"});
  EXPECT_GT(second.at("revision"), first);
  EXPECT_GT(third.at("revision"), second.at("revision"));
  EXPECT_EQ(client_.info("m").pool, "spare");
  EXPECT_EQ(client_.get("m").tensor().values<float>()[0], 10);
}

TEST_F(Verbs, PutTakesATtlAndEvictable) {
  save(matrix(), files_ / "m.npy");
  output({"put", "m", files_ / "m.npy", "--ttl", "7300", "--evictable"});
  const Json shown = json({"show", "m"});
  EXPECT_TRUE(shown.at("ttl") > 7200 && shown.at("ttl") <= 7300) << shown;
  EXPECT_EQ(shown.at("evictable"), true);
  EXPECT_TRUE(contains(output({"ls"}), "in 2h01m, evictable"));
  EXPECT_TRUE(refused(ctl({"put", "m", files_ / "m.npy", "--ttl", "0"}), 2, "--ttl: it must be above 0"));
}

TEST_F(Verbs, ShowCountsOnlyTheNamesBytesForEachHolder) {
  client_.put("small", matrix());
  const Tensor large = client_.empty({4 << 20}, DType::uint8);
  const Value held = client_.get("small");
  EXPECT_EQ(column(json({"show", "small"}).at("holders"), "held_bytes"), Json::array({kAlignment}));
}

TEST_F(Verbs, AFailedPutLeavesTheOldValue) {
  const std::uint64_t revision = client_.put("m", matrix());
  const std::string truncated = files_.write("cut.safetensors", read_file(checkpoint()).substr(0, 5000));
  EXPECT_TRUE(refused(ctl({"put", "m", truncated}), 1, "cut.safetensors"));
  EXPECT_TRUE(refused(ctl({"put", "m", files_ / "missing.npy"}), 1, "missing.npy"));
  EXPECT_TRUE(refused(ctl({"put", "m", checkpoint(), "--pool", "nowhere"}), 1, "'nowhere'"));
  EXPECT_TRUE(refused(ctl({"put", "m", checkpoint(), "--pool", "small"}), 1, "'small'"));
  EXPECT_EQ(client_.get("m").revision(), revision);
}

TEST_F(Verbs, AFailedGetLeavesTheOldFile) {
  client_.put("bundle", Bundle{{"x", matrix()}, {"y", matrix()}});
  const std::string file = files_.write("old.npy", "old");
  EXPECT_TRUE(refused(ctl({"get", "missing", file}), 1, "'missing'"));
  EXPECT_TRUE(refused(ctl({"get", "missing", file, "--timeout", "0.01"}), 1, "'missing'"));
  EXPECT_TRUE(refused(ctl({"get", "bundle", file}), 1, ".safetensors"));
  EXPECT_TRUE(refused(ctl({"get", "bundle", files_ / "no/folder.safetensors"}), 1, "No such file or directory"));
  EXPECT_EQ(read_file(file), "old");
}

TEST_F(Verbs, GetWaitsForTheName) {
  Process get(command({"get", "late", files_ / "late.npy", "--timeout", "inf"}), files_ / "log");
  ASSERT_TRUE(eventually([&] { return client_.status().waiting == 1; }));
  client_.put("late", matrix(7));
  ASSERT_EQ(get.wait(), 0);
  EXPECT_TRUE(contains(read_file(files_ / "log"), cat("Saved 'late' to '", files_ / "late.npy", "': 1 tensor, 24 B")));
  EXPECT_EQ(client_.load("again", files_ / "late.npy").tensor().values<float>()[0], 7);
}

TEST_F(Verbs, RmGoesOnAfterAMissingName) {
  for (const char* name : {"a", "b", "c", "d"}) client_.put(name, matrix());
  EXPECT_EQ(output({"rm", "a"}), "Removed 'a'\n");
  const Outcome outcome = ctl({"rm", "b", "missing", "c", "--json"});
  EXPECT_EQ(outcome.status, 1);
  EXPECT_TRUE(contains(outcome.err, "'missing'"));
  EXPECT_EQ(Json::parse(outcome.out), Json::parse(R"({"removed": ["b", "c"]})"));
  EXPECT_EQ(client_.names(), Words{"d"});
}

TEST_F(Verbs, TrimReturnsOnePoolOrAll) {
  static_cast<void>(client_.empty({8 << 20}, DType::uint8));
  static_cast<void>(client_.empty({4 << 20}, DType::uint8, {.pool = "spare"}));
  EXPECT_EQ(output({"trim", "spare"}), "Returned 4 MiB to the system\n");
  EXPECT_EQ(json({"trim"}), Json::object({{"trimmed_bytes", 8 * kMiB}}));
  EXPECT_EQ(column(json({"pools"}), "reserved_bytes"), Json({0, 0, 0}));
  EXPECT_TRUE(refused(ctl({"trim", "nowhere"}), 1, "'nowhere'"));
}

TEST_F(Verbs, OddTextIsEscapedInTablesAndExactInJson) {
  const std::string odd = "a\x1b[2J\n\"\u009b";
  client_.put(odd, Bundle{{odd, matrix()}}, {.meta = {{odd, odd}}});
  const Process worker = holder(odd, "w\x1b\xff");

  for (const Words& words : {Words{"ls"}, Words{"show", odd}, Words{"clients"}}) {
    EXPECT_EQ(output(words).find_first_of("\x1b\x9b\xff"), std::string::npos) << words[0];
  }
  EXPECT_TRUE(contains(output({"ls"}), R"(a\x1b[2J\n"\x9b)"));
  EXPECT_EQ(output({"--json", "show", odd}).find_first_of("\x1b\x9b\xff"), std::string::npos);
  const Json shown = json({"show", odd});
  EXPECT_EQ(shown.at("name"), odd);
  EXPECT_EQ(shown.at("meta").at(odd), odd);
  EXPECT_EQ(shown.at("entries").at(0).at("key"), odd);
  EXPECT_EQ(json({"get", odd, files_ / "\xff.safetensors"}).at("file"), files_ / "\ufffd.safetensors");
  EXPECT_TRUE(std::filesystem::exists(files_ / "\xff.safetensors"));
  EXPECT_EQ(output({"rm", odd}), "Removed 'a\\x1b[2J\\n\"\\x9b'\n");
}

}  // namespace
}  // namespace tensord::test
