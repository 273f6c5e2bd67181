// Reading files that are not in the page cache, or only partly.

#include <fcntl.h>
#include <sys/mman.h>

#include <algorithm>
#include <atomic>

#include "base/mapped_file.hpp"
#include "base/sizes.hpp"
#include "formats/files.hpp"
#include "support/users.hpp"

namespace {

// The library opens files and reads them directly through these two, which stand in for a file system that refuses.
enum class Refused { nothing, opening, reading };
std::atomic<Refused> refused = Refused::nothing;
std::atomic<int> refusals = 0;
std::atomic<std::uint64_t> bytes_read_directly = 0;

int refuse() {
  ++refusals;
  errno = EINVAL;
  return -1;
}

}  // namespace

// NOLINTBEGIN(bugprone-reserved-identifier,readability-identifier-naming): the linker's --wrap dictates the names.
extern "C" {
int __real_open(const char* path, int flags, mode_t mode);
ssize_t __real_pread(int file, void* bytes, size_t size, off_t offset);

int __wrap_open(const char* path, int flags, mode_t mode) {
  return (flags & O_DIRECT) != 0 && refused == Refused::opening ? refuse() : __real_open(path, flags, mode);
}

ssize_t __wrap_pread(int file, void* bytes, size_t size, off_t offset) {
  if ((::fcntl(file, F_GETFL) & O_DIRECT) == 0) return __real_pread(file, bytes, size, offset);
  if (refused == Refused::reading) return refuse();
  bytes_read_directly += size;
  return __real_pread(file, bytes, size, offset);
}
}
// NOLINTEND(bugprone-reserved-identifier,readability-identifier-naming)

namespace tensord::test {
namespace {

using formats::Checkpoint;

// From `start` on.
void evict(const std::string& path, off_t start = 0) {
  const Fd file(::open(path.c_str(), O_RDONLY | O_CLOEXEC));
  EXPECT_EQ(::fdatasync(file.get()), 0);
  EXPECT_EQ(::posix_fadvise(file.get(), start, 0, POSIX_FADV_DONTNEED), 0);
}

std::uint64_t cached_bytes(const std::string& path, std::uint64_t start = 0, std::uint64_t end = kMaxBytes) {
  const std::uint64_t size = std::min<std::uint64_t>(end, std::filesystem::file_size(path)) - start;
  const MappedFile mapping(Fd(::open(path.c_str(), O_RDONLY | O_CLOEXEC)).get(), start, size, MappedFile::Access::read);
  std::vector<unsigned char> pages(round_up(size, page_size()) / page_size());
  EXPECT_EQ(::mincore(mapping.data(), size, pages.data()), 0);
  return page_size() * std::ranges::count_if(pages, [](unsigned char page) { return (page & 1) != 0; });
}

bool can_read_without_waiting(const std::string& path) {
  char byte = 0;
  const iovec place{&byte, 1};
  return ::preadv2(Fd(::open(path.c_str(), O_RDONLY | O_CLOEXEC)).get(), &place, 1, 0, RWF_NOWAIT) == 1;
}

// What the kernel reads ahead with the header.
constexpr std::uint64_t kAroundTheHeader = 2 * kMiB;

class Uncached : public FileTest {
 protected:
  void SetUp() override {
    refused = Refused::nothing;
    refusals = 0;
    bytes_read_directly = 0;
    const std::string probe = dir_.write("probe", "x");
    evict(probe);
    if (cached_bytes(probe) != 0 || !Fd(::open(probe.c_str(), O_RDONLY | O_DIRECT | O_CLOEXEC)))
      GTEST_SKIP() << "the temporary folder is in memory, or its file system has no direct reads";
  }

  // No tensor starts on a block, and the file ends within one.
  std::string write_model(std::string_view name = "m") {
    static const std::string kBytes = random_bytes(13 * kMiB + 3);
    Contents tensors{{cat(name, "/large"), kBytes}};
    for (unsigned at = 0; at < 50; ++at) tensors.emplace_back(cat(name, at), kBytes.substr(at, at * 37 % 300));
    tensors.emplace_back(cat(name, "/last"), kBytes.substr(7, 7 * kMiB));
    return dir_.write(name, safetensors_of(tensors));
  }

  // The file has just been written, so the first reading is from the page cache.
  static void expect_the_same_from_the_disk(const std::string& path, std::optional<DType> dtype = {}) {
    const std::string expected = read_buffer(Checkpoint(path, dtype));
    evict(path);
    EXPECT_TRUE(read_buffer(Checkpoint(path, dtype)) == expected);
    EXPECT_LE(cached_bytes(path), kAroundTheHeader);
  }
};

TEST_F(Uncached, AFileArrivesWholeAndStaysOutOfTheCache) { expect_the_same_from_the_disk(write_model()); }

TEST_F(Uncached, ACachedFileIsReadFromTheCacheAndStaysThere) {
  const std::string path = write_model();
  read_buffer(Checkpoint(path));
  EXPECT_EQ(bytes_read_directly, 0U);
  EXPECT_GE(cached_bytes(path), std::filesystem::file_size(path));
}

TEST_F(Uncached, OfAPartlyCachedFileOnlyTheRestIsReadFromTheDisk) {
  const std::string path = write_model();
  const std::string expected = read_buffer(Checkpoint(path));
  const auto expect_only_the_rest = [&](const std::function<std::string()>& read) {
    evict(path, 8 * kMiB);
    bytes_read_directly = 0;
    EXPECT_TRUE(read() == expected);
    EXPECT_EQ(cached_bytes(path, 0, 8 * kMiB), 8 * kMiB);
    EXPECT_EQ(cached_bytes(path, 16 * kMiB), 0U);
    EXPECT_EQ(bytes_read_directly / kMiB, 12U);
  };
  expect_only_the_rest([&] { return read_buffer(Checkpoint(path)); });

  // The kernel does not tell another user which pages are cached, so the file system has to.
  if (::geteuid() != 0 || !can_read_without_waiting(path)) return;
  using std::filesystem::perms;
  std::filesystem::permissions(dir_.path(), perms::owner_all | perms::others_exec | perms::group_exec);
  std::filesystem::permissions(path, perms::owner_all | perms::others_read | perms::group_read);
  expect_only_the_rest([&] { return as_user(65534, [&] { return read_buffer(Checkpoint(path)); }); });
}

TEST_F(Uncached, FloatsAreConvertedToWiderAndToNarrower) {
  const std::string data = random_bytes(3 + 5'000'000 + 9'600'000 + 2);
  const std::string header =
      cat("{", entry("odd", "U8", "3", 0, 3), ",", entry("half", "BF16", "2500000", 3, 5'000'003), ",",
          entry("double", "F64", "1200000", 5'000'003, 14'600'003), ",",
          entry("end", "I8", "2", 14'600'003, 14'600'005), "}");
  // NaNs may get any payload.
  std::string finite = data;
  for (char& byte : finite) byte &= ~0x40;
  for (const DType dtype : {DType::float64, DType::float32, DType::float16})
    expect_the_same_from_the_disk(dir_.write("m", safetensors(header, finite)), dtype);
}

TEST_F(Uncached, BigEndianNumbersAreSwapped) {
  const std::string file =
      npy("{'descr': '>f4', 'fortran_order': False, 'shape': (1500001,)}", random_bytes(6'000'004));
  expect_the_same_from_the_disk(dir_.write("a.npy", file));
  expect_the_same_from_the_disk(dir_.write("a.npy", file), DType::bfloat16);
}

TEST_F(Uncached, EachShardIsReadFromWhereItIs) {
  const std::string cold = write_model("a.safetensors");
  const std::string warm = write_model("b.safetensors");
  dir_.write("model.safetensors.index.json",
             R"({"weight_map": {"a.safetensors0": "a.safetensors", "b.safetensors0": "b.safetensors"}})");
  const std::string expected = read_buffer(Checkpoint(dir_.path()));
  evict(cold);
  EXPECT_TRUE(read_buffer(Checkpoint(dir_.path())) == expected);
  EXPECT_LE(cached_bytes(cold), kAroundTheHeader);
  EXPECT_GE(cached_bytes(warm), std::filesystem::file_size(warm));
}

TEST_F(Uncached, AFileSystemThatRefusesDirectReadsIsReadThroughTheCache) {
  const std::string path = write_model();
  const std::string expected = read_buffer(Checkpoint(path));
  for (const Refused what : {Refused::opening, Refused::reading}) {
    evict(path);
    refused = what;
    refusals = 0;
    EXPECT_TRUE(read_buffer(Checkpoint(path)) == expected);
    EXPECT_GT(refusals, 0);
  }
  refused = Refused::nothing;
}

TEST_F(Uncached, AFileThatChangesHalfWayIsRefused) {
  // Threads stall in `progress` after one chunk each, and there are more chunks than threads.
  const std::string content = safetensors_of({{"w", std::string(40 * kMiB, 'x')}});
  const auto read_while = [&](const std::function<void()>& change) {
    evict(dir_.write("m", content));
    bool changed = false;
    read_buffer(Checkpoint(dir_ / "m"), [&](std::uint64_t done, std::uint64_t) {
      if (done != 0 && !std::exchange(changed, true)) change();
    });
  };
  EXPECT_ERROR(changed, "shrank", read_while([&] { std::filesystem::resize_file(dir_ / "m", 39 * kMiB); }));
  EXPECT_ERROR(changed, "changed", read_while([&] { std::fstream(dir_ / "m").seekp(kMiB) << 'y'; }));
}

}  // namespace
}  // namespace tensord::test
