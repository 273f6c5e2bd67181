// Kernels that are unlike the usual one: a sandbox that refuses calls, as gVisor does, and larger huge pages.

#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sched.h>
#include <sys/mount.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/syscall.h>

#include <csignal>

#include "support/daemon.hpp"
#include "support/expect.hpp"
#include "support/tensors.hpp"

namespace tensord::test {
namespace {

constexpr std::uint32_t kCollapseAdvice = 25;
constexpr const char* kHugePageSizeFile = "/sys/kernel/mm/transparent_hugepage/hpage_pmd_size";

void refuse_fallocate_and_collapse() {
  auto program = std::to_array<sock_filter>({
      BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr)),
      BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_fallocate, 0, 1),
      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EOPNOTSUPP),
      BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_madvise, 0, 3),
      BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, args[2])),
      BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, kCollapseAdvice, 0, 1),
      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EINVAL),
      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
  });
  const sock_fprog filter{program.size(), program.data()};
  if (::prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) != 0 || ::prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter) != 0)
    std::abort();
}

std::string doctor_under(const Daemon& daemon, const std::function<void()>& prepare) {
  const std::string output = daemon.folder() / "doctor";
  EXPECT_EQ(Process({program("tensorctl"), "--socket", daemon.socket(), "doctor"}, output, prepare).wait(), 0);
  return read_file(output);
}

std::uint64_t committed_bytes_of_segments(pid_t daemon) {
  std::uint64_t bytes = 0;
  for (const auto& entry : std::filesystem::directory_iterator(cat("/proc/", daemon, "/fd"))) {
    std::error_code closed;
    struct stat file {};
    if (std::filesystem::read_symlink(entry, closed) == "/memfd:tensord (deleted)" &&
        ::stat(entry.path().c_str(), &file) == 0)
      bytes += file.st_blocks * 512;
  }
  return bytes;
}

bool maps_a_segment(pid_t pid) { return contains(read_file(cat("/proc/", pid, "/maps")), "/memfd:tensord (deleted)"); }

TEST(Sandbox, WithoutFallocateMemoryIsStillCommittedAndCountsUntilItIsUnmapped) {
  const Daemon daemon(pool_config("64MiB"), refuse_fallocate_and_collapse);
  Process reader([&](const Line& parent) {
    const Client own = daemon.connect();
    std::ignore = own.get("name", {.timeout = kPatient});
    parent.send();
    parent.receive();
  });
  const Client client = daemon.connect();
  client.put("name", allocate(client, 8 * kMiB));
  EXPECT_TRUE(eventually([&] { return committed_bytes_of_segments(daemon.pid()) == 8 * kMiB; }));
  reader.receive();
  reader.stop();
  client.remove("name");
  client.trim();
  EXPECT_TRUE(maps_a_segment(reader.pid()));
  EXPECT_EQ(client.pools().at(0).reserved_bytes, 8 * kMiB);

  // Its program makes no call.
  reader.signal(SIGCONT);
  EXPECT_TRUE(eventually([&] { return !maps_a_segment(reader.pid()); }));
  EXPECT_EQ(client.pools().at(0).reserved_bytes, 0U);

  const std::string advice = doctor_under(daemon, refuse_fallocate_and_collapse);
  EXPECT_TRUE(contains(advice, "punches no holes"));
  EXPECT_TRUE(contains(advice, "large buffers get small pages"));
}

TEST(Sandbox, TheSizeOfAHugePageComesFromTheKernel) {
  const TempDir folder;
  const std::string claim = folder.write("size", cat(32 * kMiB, "\n"));
  const auto claim_larger_pages = [&] {
    if (::unshare(CLONE_NEWNS) != 0 || ::mount(nullptr, "/", nullptr, MS_REC | MS_PRIVATE, nullptr) != 0 ||
        ::mount(claim.c_str(), kHugePageSizeFile, nullptr, MS_BIND, nullptr) != 0)
      ::_exit(1);
  };
  if (Process([&](const Line&) { claim_larger_pages(); }).wait() != 0) GTEST_SKIP() << "it needs to mount over /sys";

  const Daemon daemon(pool_config("256MiB"), claim_larger_pages);
  const Client client = daemon.connect();
  // The first is rounded up to whole huge pages. The second takes what that leaves, and rounding it would waste too
  // much.
  const Tensor first = allocate(client, 61 * kMiB);
  EXPECT_EQ(client.pools().at(0).reserved_bytes, 64 * kMiB);
  const Tensor second = allocate(client, 7 * kMiB);
  EXPECT_EQ(client.pools().at(0).reserved_bytes, 68 * kMiB);
  EXPECT_TRUE(eventually([&] { return committed_bytes_of_segments(daemon.pid()) == 68 * kMiB; }));
}

}  // namespace
}  // namespace tensord::test
