#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>

#include "support/tensors.hpp"

namespace tensord::test {
namespace {

// What the kernel has really committed to the daemon's segments.
std::uint64_t bytes_in_segments(pid_t daemon) {
  std::map<ino_t, std::uint64_t> by_file;
  for (const auto& entry : std::filesystem::directory_iterator(cat("/proc/", daemon, "/fd"))) {
    std::error_code closed;
    struct stat status {};
    if (read_symlink(entry, closed) == "/memfd:tensord (deleted)" && ::stat(entry.path().c_str(), &status) == 0)
      by_file[status.st_ino] = status.st_blocks * 512;
  }
  std::uint64_t bytes = 0;
  for (const auto& [file, committed] : by_file) bytes += committed;
  return bytes;
}

TEST(SharedSegments, LetAPoolOfBlocksFillUnderALowLimitOnDescriptors) {
  const std::uint64_t capacity = kSanitized ? kGiB : 4 * kGiB;
  const Daemon daemon(pool_config(cat(capacity)), [] {
    const rlimit few{256, 256};
    ::setrlimit(RLIMIT_NOFILE, &few);
  });
  const Client client = daemon.connect();
  for (std::uint64_t block = 0; block < capacity / (2 * kMiB); ++block)
    client.put(cat(block), allocate(client, 2 * kMiB));
  EXPECT_EQ(daemon.pool().used_bytes, capacity);
  EXPECT_EQ(bytes_in_segments(daemon.pid()), capacity);
}

TEST(SharedSegments, GiveFreeRangesBackAndCommitThemAgainBeforeReuse) {
  Daemon daemon(pool_config("64MiB"));
  const Client client = daemon.connect();
  std::vector<Tensor> kept;
  {
    const std::vector<Tensor> all = exhaust(client, 64 * kKiB, 'k').first;
    for (std::size_t index = 0; index < all.size(); index += 100) kept.push_back(all[index]);
  }
  client.trim();
  const std::uint64_t live = kept.size() * 64 * kKiB;
  EXPECT_EQ(daemon.pool().reserved_bytes, live);
  EXPECT_EQ(bytes_in_segments(daemon.pid()), live);

  daemon.restart();
  const Tensor in_a_hole = allocate(client, 4 * kMiB);
  const Tensor rest = client.zeros({static_cast<std::int64_t>(60 * kMiB - live)}, DType::uint8);
  EXPECT_EQ(bytes_in_segments(daemon.pid()), 64 * kMiB);
  EXPECT_TRUE(is_filled(rest, 0));
  for (const Tensor& tensor : kept) EXPECT_TRUE(is_filled(tensor, 'k'));
}

TEST(SharedSegments, KeepLittleForSizesThatDoNotRecurAndOneBufferForEachThatDoes) {
  const Daemon daemon;
  const Client client = daemon.connect();
  for (std::uint64_t step = 1; step <= 100; ++step) allocate(client, kMiB + step * 7'654'321 % (31 * kMiB));
  EXPECT_LE(daemon.pool().reserved_bytes, 64 * kMiB);

  const auto cycle = [&] {
    for (const std::uint64_t mebibytes : {2, 5, 9}) allocate(client, mebibytes * kMiB);
    return client.status().requests;
  };
  for (int round = 0; round < 3; ++round) cycle();
  const std::uint64_t before = cycle();
  EXPECT_EQ(cycle(), before + 1);
}

TEST(SharedSegments, AreMappedOnlyWhereNeededUnderALimitOnAddressesOrWithLockedMemory) {
  if (kSanitized) GTEST_SKIP() << "a sanitizer needs terabytes of addresses, and ignores mlockall";
  const Daemon daemon;
  const Client client = daemon.connect();
  const Tensor large = allocate(client, 100 * kMiB);
  client.put("block", filled(client, 2 * kMiB, 'b'));
  client.put("small", filled(client, 100, 's'));
  const std::uint64_t committed = bytes_in_segments(daemon.pid());

  for (const bool locks : {false, true}) {
    Process reader([&](const Line&) {
      const Client own = daemon.connect();
      const rlim_t most = proc_bytes(::getpid(), "status", "VmSize") + 64 * kMiB;
      const rlimit limit{most, most};
      ASSERT_EQ(locks ? ::mlockall(MCL_FUTURE) : ::setrlimit(RLIMIT_AS, &limit), 0);
      for (int round = 0; round < 100; ++round) {
        const std::vector<std::optional<Value>> values = own.get_many({"block", "small"});
        ASSERT_TRUE(is_filled(values[0]->tensor(), 'b') && is_filled(values[1]->tensor(), 's'));
      }
    });
    EXPECT_EQ(reader.wait(), 0) << locks;
  }
  EXPECT_EQ(bytes_in_segments(daemon.pid()), committed);
}

TEST(LargeClient, KeepsItsChildsTensorsThroughAForkThatTakesManyEvents) {
  Daemon daemon;
  const Client client = daemon.connect();
  for (const bool crashes : {false, true}) {
    std::vector<Tensor> tensors(10'000);
    for (Tensor& tensor : tensors) tensor = filled(client, 8, 'c');
    Process child([&](const Line& parent) {
      EXPECT_EQ(client.names().size(), 0U);
      tensors.resize(9'000);
      parent.receive();
      for (const Tensor& tensor : tensors) ASSERT_TRUE(is_filled(tensor, 'c'));
    });
    if (crashes) daemon.crash();
    tensors.clear();
    EXPECT_TRUE(comes_to_use(client, 9'000 * 8));
    for (int count = 0; count < 10'000; ++count) tensors.push_back(filled(client, 8, 'x'));
    child.send();
    EXPECT_EQ(child.wait(), 0);
    tensors.clear();
    EXPECT_TRUE(comes_to_use(client, 0));
  }
}

}  // namespace
}  // namespace tensord::test
