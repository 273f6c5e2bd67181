#include "daemon/config/config.hpp"

#include "base/sizes.hpp"
#include "support/expect.hpp"
#include "support/temp_dir.hpp"

namespace tensord::daemon {
namespace {

using namespace std::chrono_literals;
using Ids = std::vector<std::uint32_t>;
using Strings = std::vector<std::string>;

constexpr std::uint64_t kLimit = 16 * kGiB;

Config read(std::string_view text) {
  const test::TempDir folder;
  return read_config(folder.write("t.toml", text), kLimit);
}

// The keys start on line 2.
broker::PoolConfig pool(std::string_view keys) { return read(cat("[pool.p]\n", keys)).pools.at(0).pool; }

Strings pool_names(const Config& config) {
  Strings names;
  names.reserve(config.pools.size());
  for (const PoolSettings& settings : config.pools) names.push_back(settings.pool.name);
  return names;
}

void expect_defaults(const Config& config) {
  EXPECT_EQ(config.socket, "");
  EXPECT_EQ(config.log_level, "info");
  EXPECT_EQ(config.linger, 30s);
  EXPECT_EQ(config.spin, 100us);
  ASSERT_EQ(pool_names(config), Strings{"default"});
  EXPECT_EQ(config.pools[0].backing, Backing::memfd);
  EXPECT_TRUE(config.pools[0].huge_pages);
  const broker::PoolConfig& only = config.pools[0].pool;
  EXPECT_EQ(only.memory, Memory::shm);
  EXPECT_EQ(only.capacity, 8 * kGiB);
  EXPECT_FALSE(only.quota);
  EXPECT_EQ(only.writers, broker::Principals{});
  EXPECT_EQ(only.readers, broker::Principals{});
}

TEST(Config, NoFileAnEmptyFileAndTheExampleAllGiveTheDefaults) {
  expect_defaults(default_config(kLimit));
  expect_defaults(read(""));
  expect_defaults(read("[pool]"));
  expect_defaults(read("[pool.default]"));
  expect_defaults(read_config(EXAMPLE_CONFIG, kLimit));
}

TEST(Config, EachLimitHasItsKey) {
  const broker::UserLimits limits =
      read(
          "[limits]\nconnections = 1\ndescriptors = '2'\nunread_descriptors = 3\nnames = 4e3\ntickets = 5_000\n"
          "holds = 6\nwaits = 7\nstored_bytes = '1%'\nqueued_bytes = '64MiB'")
          .limits;
  EXPECT_EQ((std::vector{limits.connections, *limits.descriptors, *limits.unread_descriptors, limits.names,
                         limits.tickets, limits.holds, limits.waits, limits.stored_bytes, limits.queued_bytes}),
            (std::vector<std::uint64_t>{1, 2, 3, 4000, 5000, 6, 7, kLimit / 100, 64 * kMiB}));
  for (const char* count : {"0", "-1", "1.5", "nan", "'many'", "'1,000'", "1e10"}) {
    EXPECT_ERROR(invalid_argument, ":2: limits.names: ", read(cat("[limits]\nnames = ", count)));
  }
  EXPECT_ERROR(invalid_argument, "at least \"64 MiB\"", read("[limits]\nqueued_bytes = '1MiB'"));
  EXPECT_ERROR(invalid_argument, "did you mean 'connections'?", read("[limits]\nconection = 1"));
  EXPECT_ERROR(invalid_argument, "move it under a line [limits]", read("[pool.p]\nnames = 1"));
  EXPECT_ERROR(invalid_argument, "move it above", read("[limits]\nmetrics = 9464"));
}

TEST(Config, MetricsAreOffOrAtAnAddressThatIsWrittenOut) {
  EXPECT_FALSE(read(test::read_file(EXAMPLE_CONFIG)).metrics);
  const auto address = [](std::string_view text) { return to_string(read(cat("metrics = ", text)).metrics.value()); };
  for (const char* text : {"9464", "'localhost:9464'", "'127.0.0.1:9464'"}) EXPECT_EQ(address(text), "127.0.0.1:9464");
  EXPECT_EQ(address("'[::1]:80'"), "[::1]:80");
  EXPECT_EQ(address("'127.1:080'"), "127.0.0.1:80");
  EXPECT_EQ(address("'[0:0::1%1]:80'"), "[::1%1]:80");
  for (const char* text :
       {"65536", "-1", "''", "':9464'", "'0:9464'", "'127.0.0.1'", "'a.example:80'", "'::1:80'",
        "'http://127.0.0.1:80'", "'[]:80'", "'[127.0.0.1]:80'", "'[fe80::1%no-such-interface]:80'"}) {
    EXPECT_ERROR(invalid_argument, "is not an IP address and a port", address(text));
  }
}

TEST(Config, TheExamplesCommentedSettingsAreValid) {
  std::string text = test::read_file(EXAMPLE_CONFIG);
  for (const char* line : {"socket =", "quota =", "prefixes =", "[pool.frames]", "capacity =", "backing ="}) {
    text.erase(text.find(cat("# ", line)), 2);
  }
  const Config config = read(text);
  EXPECT_EQ(config.socket, "/run/tensord/tensord.sock");
  ASSERT_EQ(pool_names(config), (Strings{"default", "frames"}));
  EXPECT_EQ(config.pools[0].pool.quota, 2 * kGiB);
  EXPECT_EQ(config.pools[1].backing, Backing::posix);
}

TEST(Config, EveryKeyIsRead) {
  const Config config = read(R"(
    socket = "/tmp/t.sock"
    log_level = "debug"
    linger = "5min"
    spin = 0
    [pool.models]
    quota = "25%"
    memory = "shm"
    capacity = "2GiB"
    writers = ["root", 1000, "1001", "@root", "@44", 0]
    readers = "*"
    prefixes = ["models/", "models/big/"]
    readers_may_block = true
    backing = "posix"
    huge_pages = false)");
  EXPECT_EQ(config.socket, "/tmp/t.sock");
  EXPECT_EQ(config.log_level, "debug");
  EXPECT_EQ(config.linger, 5min);
  EXPECT_EQ(config.spin, 0s);
  ASSERT_EQ(pool_names(config), Strings{"models"});
  const auto& [models, backing, huge_pages, heap, gpu, disk] = config.pools[0];
  EXPECT_EQ(models.capacity, 2 * kGiB);
  EXPECT_EQ(models.quota, 512 * kMiB);
  EXPECT_EQ(models.writers, (broker::Principals{.uids = {0, 1000, 1001}, .gids = {0, 44}}));
  EXPECT_EQ(models.readers, broker::Principals{.everyone = true});
  EXPECT_EQ(models.prefixes, (Strings{"models/", "models/big/"}));
  EXPECT_TRUE(models.readers_may_block);
  EXPECT_EQ(backing, Backing::posix);
  EXPECT_FALSE(huge_pages);
}

TEST(Config, ADiskIsAFolderOfOnePoolWithSizesThatMayBeShares) {
  const daemon::DiskSettings disk =
      read("[pool.p]\ndisk = '/a//b/./'\ndisk_capacity = '80%'\ndisk_quota = 4096").pools.at(0).disk;
  EXPECT_EQ((Strings{disk.folder, disk.capacity, disk.quota}), (Strings{"/a/b", "80%", "4096"}));
  EXPECT_EQ(read("[pool.default]\ndisk_capacity = '1GiB'").pools.at(0).disk.capacity, "1GiB");
  EXPECT_ERROR(invalid_argument, "not an absolute path", read("[pool.p]\ndisk = '~/cache'"));
  EXPECT_ERROR(invalid_argument, "pool 'p' has that folder", read("[pool.p]\ndisk = '/a'\n[pool.q]\ndisk = '/a/'"));
  EXPECT_ERROR(invalid_argument, "the pool has no disk", read("[pool.p]\ndisk_quota = '1GiB'"));
  EXPECT_ERROR(invalid_argument, "cannot have a disk", read("[pool.p]\ndisk = '/a'\nbacking = 'posix'"));
  EXPECT_ERROR(invalid_argument, "has no such key", read("[pool.p]\ndisk = '/a'\nmemory = 'cuda'"));
}

TEST(Config, ChoicesMayBeInEitherCase) {
  EXPECT_EQ(read("log_level = 'DEBUG'").log_level, "debug");
  EXPECT_EQ(read("[pool.p]\nmemory = 'SHM'\nbacking = 'Posix'").pools.at(0).backing, Backing::posix);
}

TEST(Config, PoolsKeepTheFilesOrder) {
  EXPECT_EQ(pool_names(read("[pool.z]\n[pool.'v1.2']\n[pool.A_b-c]")), (Strings{"z", "v1.2", "A_b-c"}));
  EXPECT_EQ(pool_names(read("pool.z.capacity = 1\npool.a.capacity = 1\npool.z.quota = 1")), (Strings{"z", "a"}));
  EXPECT_EQ(pool_names(read("pool = {z = {}, a = {}}")), (Strings{"z", "a"}));
}

TEST(Config, SizesAreReadAsPeopleTypeThem) {
  for (const char* size : {"'8GiB'", "'8 GiB'", "' 8gib '", "'8Gi'", "'8G'", "'8g'", "'8192M'", "'8\u00a0GiB'", "'50%'",
                           "'50 %'", "8589934592", "8_589_934_592", "'8589934592'", "'8589934592 B'", "8589934592.0"}) {
    EXPECT_EQ(pool(cat("capacity = ", size)).capacity, 8 * kGiB) << size;
  }
  EXPECT_EQ(pool("capacity = '1.5gib'").capacity, 1536 * kMiB);
  EXPECT_EQ(pool("capacity = '8GB'").capacity, 8'000'000'000U);
  EXPECT_EQ(pool("capacity = 8e9").capacity, 8'000'000'000U);
  EXPECT_EQ(pool("capacity = '4.1 MB'").capacity, 4'100'000U);
  EXPECT_EQ(pool("capacity = '12.5%'").capacity, 2 * kGiB);
  EXPECT_EQ(pool("capacity = '100%'").capacity, kLimit);
  EXPECT_EQ(pool("capacity = '1PiB'").capacity, kMaxBytes);
}

TEST(Config, BadSizesAreRefused) {
  for (const char* size : {"0", "-1", "'0GiB'", "'-8GiB'", "'0%'", "'-5%'", "'0.0001KiB'"}) {
    EXPECT_ERROR(invalid_argument, "is not above zero", pool(cat("capacity = ", size))) << size;
  }
  for (const char* size : {"'1025TiB'", "1125899906842625", "'99999999999999999999999'", "'17179869184GiB'", "inf"}) {
    EXPECT_ERROR(invalid_argument, "is too large; write at most 1 PiB", pool(cat("capacity = ", size))) << size;
  }
  for (const char* size :
       {"''", "'GiB'", "'8 gigs'", "'1,5GiB'", "'1,024MiB'", "'8GiB 2MiB'", "0.5", "nan", "'0x10'"}) {
    EXPECT_ERROR(invalid_argument, "is not a size; write", pool(cat("capacity = ", size))) << size;
  }
  EXPECT_ERROR(invalid_argument, "t.toml:2: pool.p.quota: '101%' is more than the whole", pool("quota = '101%'"));
}

TEST(Config, TimesAreReadAsPeopleTypeThem) {
  for (const char* time : {"90", "90.0", "'90'", "'90s'", "'90 seconds'", "'1.5min'", "'1.5m'", "'90000MS'"}) {
    EXPECT_EQ(read(cat("linger = ", time)).linger, 90s) << time;
  }
  for (const char* time : {"'50us'", "'50 \u00b5s'", "'0.05ms'", "'50000ns'", "0.00005"}) {
    EXPECT_EQ(read(cat("spin = ", time)).spin, 50us) << time;
  }
  EXPECT_EQ(read("spin = '10ms'").spin, 10ms);
  EXPECT_EQ(read("linger = '365d'").linger, 365 * 24h);
}

TEST(Config, BadTimesAreRefused) {
  EXPECT_ERROR(invalid_argument, "t.toml:1: linger: it is not above zero", read("linger = 0"));
  EXPECT_ERROR(invalid_argument, "'-1' is negative", read("spin = -1"));
  EXPECT_ERROR(invalid_argument, "'1e30s' is too long", read("linger = '1e30s'"));
  EXPECT_ERROR(invalid_argument, "'soon' is not a time", read("linger = 'soon'"));
  EXPECT_ERROR(invalid_argument, "'1m30s' is not a time", read("linger = '1m30s'"));
  EXPECT_ERROR(invalid_argument, "spin: it is too long; write at most \"10ms\"", read("spin = '10001us'"));
}

TEST(Config, UnknownUsersAndImpossibleIdsAreRefusedOnTheirOwnLine) {
  EXPECT_ERROR(invalid_argument, "t.toml:4: pool.p.writers: there is no user 'no-such-user'; create it",
               pool("writers = [\n'root',\n'no-such-user']"));
  EXPECT_ERROR(invalid_argument, "there is no group 'no-such-group'", pool("readers = '@no-such-group'"));
  EXPECT_ERROR(invalid_argument, "there is no group ''", pool("readers = '@'"));
  EXPECT_ERROR(invalid_argument, "there is no user ''", pool("readers = ''"));
  EXPECT_ERROR(invalid_argument, "write several as a list", pool("readers = 'root, daemon'"));
  EXPECT_ERROR(invalid_argument, "has a NUL character", pool(R"(readers = "root\u0000x")"));
  for (const char* id : {"-1", "4294967295", "4294967296", "'@4294967296'", "'99999999999999999999'"}) {
    EXPECT_ERROR(invalid_argument, "is not a valid id", pool(cat("readers = ", id))) << id;
  }
  EXPECT_EQ(pool("readers = 4294967294").readers.uids, Ids{4294967294});
}

TEST(Config, AnUnknownKeyGetsTheNearestKeyOrTheList) {
  EXPECT_ERROR(invalid_argument, "t.toml:2: pool.p.capcity: unknown key; did you mean 'capacity'?",
               pool("capcity = 1"));
  EXPECT_ERROR(invalid_argument, "did you mean 'huge_pages'?", pool("HugePages = true"));
  EXPECT_ERROR(invalid_argument, "did you mean 'log_level'?", read("log-level = 'info'"));
  EXPECT_ERROR(invalid_argument, "t.toml:2: pools: unknown key; did you mean 'pool'?", read("\n[pools.default]"));
  EXPECT_ERROR(invalid_argument, "use socket, log_level, linger, spin, metrics, limits or pool", read("threads = 4"));
  EXPECT_ERROR(invalid_argument, "\\x1b[2J: unknown key", read(R"("\u001b[2J" = 1)"));
}

TEST(Config, AKeyInTheWrongPlaceIsToldWhereToGo) {
  EXPECT_ERROR(invalid_argument, "move it above the first [pool.NAME]", pool("linger = 5"));
  EXPECT_ERROR(invalid_argument, "move it under a line such as [pool.default]", read("capacity = 1"));
  EXPECT_ERROR(invalid_argument, "t.toml:2: pool.capacity: not a pool", read("[pool]\ncapacity = 1"));
  EXPECT_ERROR(invalid_argument, "t.toml:1: pool: not a table of pools", read("[[pool]]\nname = 'a'"));
  EXPECT_ERROR(invalid_argument, "[pool.\"v1.2\"]", read("[pool.v1.2]"));
}

TEST(Config, WrongTypesAndChoicesSayWhatToWrite) {
  EXPECT_ERROR(invalid_argument, "huge_pages: this is a string; write true or false", pool("huge_pages = 'no'"));
  EXPECT_ERROR(invalid_argument, "capacity: this is a list; write a size", pool("capacity = [1]"));
  EXPECT_ERROR(invalid_argument, "writers: this is a boolean; write a user name", pool("writers = true"));
  EXPECT_ERROR(invalid_argument, "linger: this is a date or time; write a time", read("linger = 00:00:30"));
  EXPECT_ERROR(invalid_argument, "'loud'; use debug, info, warning or error", read("log_level = 'loud'"));
  EXPECT_ERROR(invalid_argument, "'file'; use memfd or posix", pool("backing = 'file'"));
  EXPECT_ERROR(invalid_argument, "'mem'; use shm, dma or cuda", pool("memory = 'mem'"));
}

TEST(Config, DevicesGetPoolsOnlyWhenTheFileNamesNone) {
  EXPECT_TRUE(default_config(kLimit).add_device_pools);
  EXPECT_TRUE(read("linger = 1").add_device_pools);
  EXPECT_FALSE(read("[pool.default]").add_device_pools);
}

TEST(Config, AHeapIsANameOrItsDevicesPath) {
  const auto heap = [](const char* text) { return read(cat("[pool.p]\nmemory = 'dma'\n", text)).pools.at(0).heap; };
  EXPECT_EQ(heap(""), "");
  EXPECT_EQ(heap("heap = 'linux,cma'"), "linux,cma");
  EXPECT_EQ(heap("heap = '/dev/dma_heap/system'"), "system");
  EXPECT_EQ(heap("heap = '/dev/udmabuf'"), "udmabuf");
  for (const char* bad : {"heap = ''", "heap = '..'", "heap = '../null'", "heap = '/dev/null'"})
    EXPECT_ERROR(invalid_argument, "is not a heap; write a name in /dev/dma_heap", heap(bad));
}

TEST(Config, AKeyOfAnotherKindOfMemoryIsRefused) {
  EXPECT_ERROR(invalid_argument, "t.toml:2: pool.p.heap: a pool of shm memory has no such key",
               pool("heap = 'system'"));
  EXPECT_ERROR(invalid_argument, "backing: a pool of dma memory has no", pool("backing = 'posix'\nmemory = 'dma'"));
}

TEST(Config, AGpuIsWrittenAsTorchOrNvidiaSmiWritesIt) {
  const auto device = [](const char* text) {
    return read(cat("[pool.p]\nmemory = 'cuda'\ndevice = '", text, "'")).pools.at(0).gpu.device;
  };
  EXPECT_EQ(device("cuda"), "cuda:0");
  EXPECT_EQ(device("cuda:3"), "cuda:3");
  EXPECT_EQ(device("GPU-8a5e"), "GPU-8a5e");
  EXPECT_EQ(device("MIG-8a5e"), "GPU-8a5e");
}

TEST(Config, OnlyACudaPoolHasADeviceAndThatIsAGpu) {
  EXPECT_ERROR(invalid_argument, "'gpu0' is not a GPU", pool("memory = 'cuda'\ndevice = 'gpu0'"));
  EXPECT_ERROR(invalid_argument, "is not a GPU", pool("memory = 'cuda'\ndevice = 'cuda:99999999999'"));
  EXPECT_ERROR(invalid_argument, "write memory = \"cuda\"", pool("device = 'cuda:0'"));
}

TEST(Config, TheSocketIsAnAbsolutePathThatFitsAnAddress) {
  EXPECT_ERROR(invalid_argument, "'~/t.sock' is not an absolute path", read("socket = '~/t.sock'"));
  EXPECT_ERROR(invalid_argument, "is a folder", read("socket = '/run/'"));
  EXPECT_EQ(read(cat("socket = '/", std::string(106, 's'), "'")).socket.size(), 107U);
  EXPECT_ERROR(invalid_argument, "at most 107 bytes", read(cat("socket = '/", std::string(107, 's'), "'")));
}

TEST(Config, PoolNamesAndTheirNumberAreLimited) {
  EXPECT_EQ(pool_names(read(cat("[pool.", std::string(64, 'n'), "]"))), Strings{std::string(64, 'n')});
  for (const std::string& name : Strings{"", "a b", "a/b", "caf\u00e9", std::string(65, 'n')}) {
    EXPECT_ERROR(invalid_argument, "not a valid pool name", read(cat("[pool.'", name, "']"))) << name;
  }
  std::string text;
  for (int number = 0; number < 64; ++number) text += cat("[pool.p", number, "]\n");
  EXPECT_EQ(read(text).pools.size(), 64U);
  EXPECT_ERROR(invalid_argument, "t.toml:65: pool.extra: too many pools", read(text + "[pool.extra]"));
}

TEST(Config, ANameBelongsToAtMostOnePool) {
  const auto with_second = [](std::string_view prefix) {
    return read(cat("[pool.a]\nprefixes = 'models/'\n[pool.b]\nprefixes = ['", prefix, "']"));
  };
  for (const char* prefix : {"models/", "models/big/", "mod"}) {
    EXPECT_ERROR(invalid_argument, cat("t.toml:4: pool.b.prefixes: '", prefix, "' overlaps 'models/' of pool 'a'"),
                 with_second(prefix));
  }
  EXPECT_ERROR(invalid_argument, "an empty prefix", with_second(""));
  EXPECT_ERROR(invalid_argument, "at most 1024 bytes", with_second(std::string(1025, 'x')));
  EXPECT_EQ(with_second("models2/").pools[1].pool.prefixes, Strings{"models2/"});
}

TEST(Config, BrokenTomlShowsItsLine) {
  EXPECT_ERROR(invalid_argument, "replace its no-break spaces", pool("quota =\u00a01"));
  EXPECT_ERROR(invalid_argument, "t.toml:2: 'capacity = 8GiB' is not valid TOML", pool("capacity = 8GiB\nquota = 1"));
  EXPECT_ERROR(invalid_argument, "t.toml:3: 'quota = 2' is not valid TOML", pool("quota = 1\nquota = 2"));
  EXPECT_ERROR(invalid_argument, "t.toml:2: '# caf\\xe9' is not UTF-8 text", pool("# caf\xe9"));
}

TEST(Config, EncodingsAndLineEndsDoNotMatter) {
  const auto lines = [](std::string_view end) { return cat("# note", end, "[pool.p]", end, "capacity = '1GiB'", end); };
  std::string little_endian = "\xff\xfe";
  std::string big_endian = "\xfe\xff";
  for (const char c : lines("\r\n")) {
    little_endian += {c, '\0'};
    big_endian += {'\0', c};
  }
  for (const std::string& text :
       {lines("\r\n"), lines("\r"), "\xef\xbb\xbf" + lines("\n"), little_endian, big_endian}) {
    EXPECT_EQ(read(text).pools.at(0).pool.capacity, kGiB);
  }
  EXPECT_ERROR(invalid_argument, "t.toml:4: pool.p.oops", read(lines("\r\n") + "oops = 1\r\n"));
}

TEST(Config, WhatIsNotAConfigFileIsRefused) {
  const test::TempDir folder;
  EXPECT_ERROR(not_found, "missing.toml: cannot open the config file", read_config(folder / "missing.toml", kLimit));
  EXPECT_ERROR(invalid_argument, "Is a directory", read_config(folder.path(), kLimit));
  EXPECT_ERROR(invalid_argument, "at most 1 MiB", read_config("/dev/zero", kLimit));
}

}  // namespace
}  // namespace tensord::daemon
