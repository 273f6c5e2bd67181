// What a release left on a disk must mean the same to every later version.
//
// A released format's archive in samples/ never changes. `WRITE_DISK_SAMPLES=1 disk_test` writes that of
// kPresentFormat.

#include "disk/fixture.hpp"

namespace tensord::test {
namespace {

constexpr int kPresentFormat = 1;
// More than one piece of a file's checksum.
constexpr std::uint64_t kLargeBytes = 9 * kMiB + 1;
// So many that their index lies in a buffer.
constexpr std::size_t kManyKeys = 1000;
constexpr Seconds kCentury = std::chrono::years(100);

std::string sample_of(int format) { return cat(DISK_SAMPLES "/format", format, ".tar.gz"); }

std::string long_key(std::size_t number) { return cat(std::string(40, 'k'), number); }

void tar(const char* mode, const std::string& archive, const DiskDaemon& disk) {
  const Outcome outcome = run({"/bin/tar", mode, archive, "--no-same-owner", "--exclude=lock", "--exclude=reserve",
                               "-C", disk.volume / ".", "disk"});
  ASSERT_EQ(outcome.status, 0) << outcome.err;
}

void write_sample() {
  DiskDaemon disk;
  const Client& client = disk.client;
  disk.cache("spilled", kLargeBytes, 's');
  allocate(client, kLargeBytes);

  const Tensor numbers = count_up(client.empty({3}, DType::int32));
  client.put("bundle", Bundle({{"x", numbers}, {"y", filled(client, 5000, 'y')}}), {.meta = {{"step", "7"}}},
             Persist::yes);
  client.put("view", numbers.slice(0, {}, {}, -1), {.ttl = kCentury}, Persist::yes);
  std::vector<std::pair<std::string, Tensor>> many;
  many.reserve(kManyKeys);
  for (std::size_t number = 0; number < kManyKeys; ++number) many.emplace_back(long_key(number), numbers);
  client.put("many", Bundle(many), {}, Persist::yes);

  disk.daemon.keeper().signal(SIGTERM);
  disk.daemon.keeper().wait();
  tar("-czf", sample_of(kPresentFormat), disk);
}

void expect_sample(int format) {
  DiskDaemon disk;
  disk.daemon.kill();
  std::filesystem::remove_all(disk.folder());
  tar("-xzf", sample_of(format), disk);
  disk.daemon.start();
  const Client client = disk.daemon.connect();

  const Value bundle = client.get("bundle");
  EXPECT_EQ(ints(bundle["x"]), (Ints{0, 1, 2}));
  EXPECT_EQ(bytes_of(bundle["y"]), std::string(5000, 'y'));
  EXPECT_EQ(bundle.meta(), (Meta{{"step", "7"}}));
  EXPECT_EQ(ints(client.get("view").tensor()), (Ints{2, 1, 0}));
  const Value many = client.get("many");
  EXPECT_EQ(many.bundle().size(), kManyKeys);
  EXPECT_EQ(ints(many[long_key(kManyKeys - 1)]), (Ints{0, 1, 2}));
  const Tensor spilled = client.get("spilled").tensor();
  EXPECT_TRUE(spilled.nbytes() == kLargeBytes && is_filled(spilled, 's'));

  for (const NameDetails& name : client.list_details()) {
    EXPECT_TRUE(std::filesystem::exists(disk.file_of(name.revision))) << name.name;
    EXPECT_EQ(name.persistent, name.name != "spilled");
    EXPECT_EQ(name.evictable, name.name == "spilled");
    EXPECT_EQ(name.ttl.has_value(), name.name == "view");
  }
  EXPECT_GT(client.info("view").ttl.value_or(0), kCentury.count() / 2);
}

TEST(StoredDisk, OfEachFormatStillOpensAndMeansTheSame) {
  if (std::getenv("WRITE_DISK_SAMPLES") != nullptr) write_sample();
  for (int format = 1; format <= kPresentFormat; ++format) expect_sample(format);
}

}  // namespace
}  // namespace tensord::test
