#include <gtest/gtest.h>

#include <csignal>
#include <cstring>

#include "daemon/raw_client.hpp"
#include "support/expect.hpp"

namespace tensord::test {
namespace {

namespace fs = std::filesystem;

constexpr const char* kPosixPool = "[pool.default]\ncapacity = '16MiB'\nbacking = 'posix'\n";

// Always with a socket of its own, so that even a run that should have been refused meets no other daemon.
Outcome run_daemon(const std::string& socket, std::vector<std::string> arguments = {}) {
  arguments.insert(arguments.begin(), {program("tensord"), "--socket", socket});
  return run(arguments);
}

std::string posix_path(const RawClient& client, const wire::Grant& grant) {
  return "/dev/shm" + client.attached.at(grant.segment).first.shm_name;
}

// With its sockets silent, only a timer can wake the daemon.
bool has_no_timer_set(pid_t pid) {
  std::size_t timers = 0;
  for (const auto& entry : fs::directory_iterator(cat("/proc/", pid, "/fdinfo"))) {
    const std::string info = read_file(entry.path());
    if (info.find("it_value:") == std::string::npos) continue;
    ++timers;
    if (info.find("it_value: (0, 0)") == std::string::npos) return false;
  }
  return timers > 0;
}

TEST(Program, ChecksAConfigWithoutServing) {
  const TempDir folder;
  const std::string good = folder.write("good.toml", "[pool.frames]\ncapacity = '64MiB'\n");
  const Outcome valid = run_daemon(folder / "socket", {"--config", good, "--check-config"});
  EXPECT_EQ(valid.status, 0);
  EXPECT_EQ(valid.out, "pool frames: 64 MiB of shm\nthe configuration is valid\n");

  const std::string bad = folder.write("bad.toml", "[pool.frames]\ncapasity = '64MiB'\n");
  for (const auto& [file, cause] : {std::pair(bad, "capasity"), std::pair(folder / "missing.toml", "missing.toml")}) {
    const Outcome invalid = run_daemon(folder / "socket", {"--config", file, "--check-config"});
    EXPECT_EQ(invalid.status, 1);
    EXPECT_EQ(invalid.out, "");
    EXPECT_TRUE(contains(invalid.err, cause));
  }
  EXPECT_FALSE(fs::exists(folder / "socket.lock"));
}

TEST(Program, ExitsWith2OnWrongUsage) {
  const TempDir folder;
  for (const char* argument :
       {"--nonsense", "stray", "--config", "--idle-exit=0", "--idle-exit=soon", "--watchdog=1ms", "--watchdog=-1"}) {
    const Outcome outcome = run_daemon(folder / "socket", {argument});
    EXPECT_EQ(outcome.status, 2) << argument;
    EXPECT_TRUE(contains(outcome.err, "see tensord --help"));
  }
  for (const char* option : {"--config", "--socket"})
    EXPECT_TRUE(contains(run({program("tensord"), "--check-config", option, ""}).err, "the value is empty"));
  EXPECT_EQ(run_daemon(folder / "socket", {"--help"}).status, 0);
}

TEST(Program, RefusesASocketThatAnotherDaemonServes) {
  const Daemon daemon;
  const auto expect_refusal = [&] {
    const Outcome second = run_daemon(daemon.socket());
    EXPECT_EQ(second.status, 1);
    EXPECT_TRUE(contains(second.err, "another daemon already serves"));
    EXPECT_EQ(RawClient(daemon).pool().name, "default");
  };
  expect_refusal();
  ASSERT_TRUE(fs::remove(daemon.socket() + ".lock"));
  expect_refusal();
}

TEST(Program, LeavesARegularFileAtTheSocketPathAlone) {
  const TempDir folder;
  const Outcome outcome = run_daemon(folder.write("notes", "precious"));
  EXPECT_EQ(outcome.status, 1);
  EXPECT_TRUE(contains(outcome.err, "exists and is not a socket"));
  EXPECT_EQ(read_file(folder / "notes"), "precious");
  EXPECT_FALSE(fs::exists(folder / "notes.lock"));
}

TEST(Program, CleansUpOnSigtermAndMappedTensorsStayReadable) {
  Daemon daemon(kPosixPool);
  RawClient client(daemon);
  const wire::Grant grant = client.allocate(2 * kMiB);
  const MappedFile mapping = client.map(grant);
  std::memcpy(mapping.data() + kMiB, "still here", 10);
  ASSERT_TRUE(fs::is_regular_file(posix_path(client, grant)));

  daemon.keeper().signal(SIGTERM);
  EXPECT_EQ(daemon.keeper().wait(), 0);
  for (const std::string& path : {daemon.socket(), daemon.socket() + ".lock", posix_path(client, grant)}) {
    EXPECT_FALSE(fs::exists(path)) << path;
  }
  EXPECT_EQ(std::memcmp(mapping.data() + kMiB, "still here", 10), 0);
}

TEST(Program, RemovesTheSocketAndSegmentsOfAKilledDaemonButNotAnothers) {
  Daemon daemon(kPosixPool);
  const Daemon neighbour(kPosixPool);
  RawClient client(daemon);
  RawClient other(neighbour);
  const std::string left = posix_path(client, client.allocate(1));
  const std::string kept = posix_path(other, other.allocate(1));
  daemon.kill();
  ASSERT_TRUE(fs::is_socket(daemon.socket()) && fs::is_regular_file(left));

  daemon.start();
  EXPECT_EQ(RawClient(daemon).pool().buffers, 0);
  EXPECT_FALSE(fs::exists(left));
  EXPECT_TRUE(fs::is_regular_file(kept));
}

TEST(Program, ExitsWhenIdleIfAskedTo) {
  const TempDir folder;
  const Outcome outcome = run_daemon(folder / "socket", {"--idle-exit", "10ms"});
  EXPECT_EQ(outcome.status, 0);
  EXPECT_TRUE(contains(outcome.out + outcome.err, "nothing has been held"));
  EXPECT_TRUE(fs::is_empty(folder.path()));
}

// A sanitizer has a heap of its own.
#ifndef TENSORD_TEST_SANITIZED
TEST(Program, GivesItsHeapBackWhenTheNamesHaveGone) {
  constexpr int kNames = 4000;
  Daemon daemon("linger = '10ms'\n");
  RawClient client(daemon);
  const auto heap = [pid = daemon.pid()] { return proc_bytes(pid, "status", "RssAnon"); };
  const wire::Value value{{client.allocate(1).hold}, {.tensors = 1, .index = std::string(16 * kKiB, 'i')}};
  const std::uint64_t at_first = heap();
  for (int name = 0; name <= kNames; ++name) client.ask<wire::Published>(wire::Put{cat(name), value});
  ASSERT_GT(heap(), at_first + 60 * kMiB);

  // The last one pins the heap's end.
  for (int name = 0; name < kNames; ++name) client.ask<wire::Done>(wire::Remove{cat(name)});
  EXPECT_TRUE(eventually([&] { return heap() < at_first + 6 * kMiB; })) << heap();
}
#endif

TEST(Program, GivesPooledMemoryBackByItselfAndThenSetsNoTimer) {
  Daemon daemon(cat("linger = '10ms'\n", kPosixPool), {}, {"--watchdog=0"});
  RawClient client(daemon);
  const wire::Grant held = client.allocate(2 * kMiB);
  const wire::Grant released = client.allocate(4 * kMiB);
  client.send({.call = wire::Release{{released.hold}}});

  EXPECT_TRUE(eventually([&] { return !fs::exists(posix_path(client, released)); }));
  client.start(wire::ListPools{});
  const wire::Reply reply = client.receive();
  EXPECT_EQ(reply.retired, std::vector{released.segment});
  EXPECT_EQ(std::get<wire::Pools>(reply.result).pools.at(0).reserved_bytes, held.size);
  EXPECT_TRUE(eventually([&] { return has_no_timer_set(daemon.process().pid()); }));
}

}  // namespace
}  // namespace tensord::test
