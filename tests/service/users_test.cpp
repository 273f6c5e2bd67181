// Real separate users and namespaces.

#include <fcntl.h>
#include <linux/capability.h>
#include <sched.h>
#include <sys/mman.h>
#include <sys/mount.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/wait.h>

#include "service/fixture.hpp"

namespace tensord::test {
namespace {

// Across an exec, since the build folder may be closed to other users. The daemon heeds no capability.
bool keep_reading_any_file() {
  constexpr std::uint32_t kMask = 1U << CAP_DAC_OVERRIDE;
  __user_cap_header_struct header{_LINUX_CAPABILITY_VERSION_3};
  std::array<__user_cap_data_struct, 2> sets{{{kMask, kMask, kMask}}};
  return ::syscall(SYS_capset, &header, sets.data()) == 0 &&
         ::prctl(PR_CAP_AMBIENT, PR_CAP_AMBIENT_RAISE, CAP_DAC_OVERRIDE, 0, 0) == 0;
}

class Users : public SharedDaemon {
 protected:
  // What tensorctl prints for this user.
  [[nodiscard]] std::string ctl_as(uid_t user, std::vector<std::string> words) const {
    words.insert(words.begin(), {program("tensorctl"), "--socket", daemon->socket()});
    const TempDir folder;
    Process(words, folder / "out", [&] {
      if (::prctl(PR_SET_KEEPCAPS, 1) != 0 || !become(user) || !keep_reading_any_file()) ::_exit(99);
    }).wait();
    return read_file(folder / "out");
  }
};

TEST_F(Users, AGroupGivesTheRightAndItsReaderCannotGetAWritableDescriptor) {
  constexpr gid_t kGroup = 60020;
  daemon.emplace(pool_config("64MiB", cat("writers = ", kAlice, "\nreaders = '@", kGroup, "'")));
  const Client writer = connect_as(kAlice);
  writer.put("name", filled(writer, 2 * kMiB, 'n'));
  Process reader([&](const Line&) {
    ASSERT_TRUE(become(kCarol, {kGroup}));
    // Or /proc/self/fd would be closed to it, which would prove nothing.
    ASSERT_EQ(::prctl(PR_SET_DUMPABLE, 1), 0);
    EXPECT_TRUE(is_filled(daemon->connect().get("name").tensor(), 'n'));
    RawClient raw(*daemon);
    raw.ask<wire::Found>(wire::Get{"name"});
    ASSERT_EQ(raw.attached.size(), 2U) << "the segment and the control table";
    for (const auto& [segment, entry] : raw.attached) {
      const int file = entry.second.get();
      EXPECT_EQ(::mmap(nullptr, page_size(), PROT_WRITE, MAP_SHARED, file, 0), MAP_FAILED);
      EXPECT_FALSE(Fd(::open(cat("/proc/self/fd/", file).c_str(), O_RDWR | O_CLOEXEC)));
      EXPECT_NE(::fchmod(file, 0666), 0);
    }
  });
  EXPECT_EQ(reader.wait(), 0);
  EXPECT_ERROR(permission_denied, "no right", connect_as(kCarol));
}

TEST_F(Users, OneWhoFillsAPoolIsStoppedByTheQuotaAndNamedInErrorsAndByTheCli) {
  start("quota = '40MiB'");
  Process greedy([&](const Line& parent) {
    ASSERT_TRUE(become(kAlice));
    ::prctl(PR_SET_NAME, "greedy");
    const Client client = daemon->connect();
    client.put("model", allocate(client, 8 * kMiB));
    const auto [tensors, refusal] = exhaust(client, 8 * kMiB, 'g');
    EXPECT_TRUE(contains(refusal, cat("user ", kAlice, " has reached its quota of 40 MiB")));
    parent.send();
    parent.receive();
  });
  greedy.receive();
  const Client bob = connect_as(kBob);
  const Tensor rest = allocate(bob, 24 * kMiB);
  EXPECT_ERROR(out_of_memory, cat("pid ", greedy.pid(), " 'greedy' of user ", kAlice, " (32 MiB)"),
               allocate(bob, kMiB));
  const std::string clients = ctl_as(kBob, {"clients"});
  EXPECT_TRUE(contains(clients, cat(greedy.pid(), "  ", kAlice, "        1        4  32 MiB")));
  EXPECT_TRUE(contains(clients, "greedy"));
  EXPECT_TRUE(contains(ctl_as(kBob, {"ls"}), cat("default  ", bob.get("model").revision(), "  ", kAlice)));
  EXPECT_TRUE(contains(ctl_as(kBob, {"doctor"}), cat("user ", kAlice, " is at 40 MiB of its quota of 40 MiB")));
  greedy.send();
  EXPECT_EQ(greedy.wait(), 0);
}

TEST_F(Users, WhatOneSeesOfOthersFollowsItsRights) {
  start(cat("[pool.secret]\nwriters = ", kAlice));
  const Client alice = connect_as(kAlice);
  const Client bob = connect_as(kBob);
  const Client carol = connect_as(kCarol);
  const Tensor hidden = allocate(alice, 4 * kMiB, {.pool = "secret"});
  alice.put("hidden", hidden);
  EXPECT_TRUE(bob.clients().empty()) << "nobody holds anything in its pool";
  EXPECT_ERROR(permission_denied, "secret", bob.clients("hidden"));

  alice.put("open", allocate(alice, 2 * kMiB));
  const std::vector<Value> held{alice.get("open"), carol.get("open")};
  const std::vector<ClientInfo> seen = bob.clients();
  ASSERT_EQ(seen.size(), 2U);
  EXPECT_EQ(std::pair(seen[0].uid, seen[0].held_bytes), std::pair(kAlice, 2 * kMiB));
  EXPECT_EQ(seen[1].uid, kCarol);
  EXPECT_TRUE(carol.clients().empty() && carol.clients("open").empty());
  EXPECT_EQ(daemon->connect().clients().at(0).held_bytes, 6 * kMiB);

  for (const Client& client : {bob, carol}) {
    EXPECT_EQ(client.names(), std::vector<std::string>{"open"});
    EXPECT_EQ(client.pools().size(), 1U);
    EXPECT_FALSE(contains(client.metrics(), "secret"));
  }
  EXPECT_TRUE(contains(bob.metrics(), cat("uid=\"", kAlice, "\"} ", 2 * kMiB)));
  EXPECT_FALSE(contains(carol.metrics(), cat(kAlice)));
}

TEST_F(Users, DoctorSaysWhichRightIsMissing) {
  start();
  EXPECT_TRUE(contains(ctl_as(kCarol, {"doctor"}), cat("user ", kCarol, " may only read 'default'")));
  EXPECT_TRUE(contains(ctl_as(kCarol + 1, {"doctor"}), "add it to a pool's readers or writers"));
}

// Runs the body as process 1 of new mount, PID, IPC, network and user namespaces, with an empty /dev/shm and /proc. It
// cannot be traced, and to the daemon it is this user.
Process contained(uid_t user, const std::function<void(const Line&)>& body) {
  return Process([&](const Line& parent) {
    ASSERT_EQ(::unshare(CLONE_NEWNS | CLONE_NEWPID | CLONE_NEWIPC | CLONE_NEWNET), 0);
    ASSERT_EQ(::mount(nullptr, "/", nullptr, MS_REC | MS_PRIVATE, nullptr), 0);
    for (const char* folder : {"/dev/shm", "/proc"}) ASSERT_EQ(::mount("none", folder, "tmpfs", MS_RDONLY, nullptr), 0);
    const pid_t child = ::fork();
    if (child != 0) {
      int status = 0;
      ::_exit(::waitpid(child, &status, 0) == child && status == 0 ? 0 : 1);
    }
    ASSERT_TRUE(::getpid() == 1 && become(user));
    // Many systems keep user namespaces from ordinary users.
    if (::unshare(CLONE_NEWUSER) == 0) ::prctl(PR_SET_PDEATHSIG, SIGKILL);
    ::prctl(PR_SET_DUMPABLE, 0);
    body(parent);
  });
}

TEST_F(Users, BetweenContainersTheSocketIsEnough) {
  const auto unshare = [](const Line&) {
    ::_exit(::unshare(CLONE_NEWNS | CLONE_NEWPID | CLONE_NEWIPC | CLONE_NEWNET) == 0 &&
                    ::mount(nullptr, "/", nullptr, MS_REC | MS_PRIVATE, nullptr) == 0
                ? 0
                : 1);
  };
  if (Process(unshare).wait() != 0) GTEST_SKIP() << "this process may not make namespaces";
  start();
  Process producer = contained(kAlice, [&](const Line& parent) {
    const Client client = daemon->connect();
    client.put("model", filled(client, 4 * kMiB, 'm'));
    client.sender("frames", {.min_receivers = 1}).send(filled(client, 100, 'f'));
    const Tensor shared = filled(client, 100, 's');
    const WriteGuard guard = shared.write();
    parent.send(shared.share());
    parent.receive();
  });
  Process consumer = contained(kBob, [&](const Line& parent) {
    const Client client = daemon->connect();
    EXPECT_TRUE(is_filled(client.receiver("frames").recv().tensor(), 'f'));
    EXPECT_TRUE(is_filled(client.get("model").tensor(), 'm'));
    const Tensor shared = client.claim(parent.receive()).tensor();
    // Both are process 1, which must not confuse the lock.
    EXPECT_ERROR(timeout, "", shared.write(kBrief));
    parent.send();
    shared.write().close();
    EXPECT_TRUE(is_filled(shared, 's'));
  });
  consumer.send(producer.receive());
  consumer.receive();
  producer.kill();
  EXPECT_EQ(consumer.wait(), 0);
  EXPECT_TRUE(comes_to_use(daemon->connect(), 4 * kMiB));
}

}  // namespace
}  // namespace tensord::test
