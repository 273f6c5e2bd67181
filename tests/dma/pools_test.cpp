// Pools of DMA-BUFs. The conformance suite has what they share with other memory.

#include <sys/syscall.h>

#include <atomic>
#include <sstream>
#include <thread>

#include "base/mapped_file.hpp"
#include "dma/devices.hpp"

namespace tensord::test {
namespace {

class DmaPool : public testing::TestWithParam<const char*> {
 protected:
  void SetUp() override {
    SKIP_UNLESS(has_heap(GetParam()) && DeviceWork::available(), "such heap or no vgem device");
    daemon.emplace(dma_config(cat("heap = '", GetParam(), "'"), "96MiB"));
    client = daemon->connect();
  }
  [[nodiscard]] PoolInfo pool() const { return client.pools().at(1); }

  std::optional<Daemon> daemon;
  Client client;
};

INSTANTIATE_TEST_SUITE_P(Heaps, DmaPool, testing::Values("system", "udmabuf"),
                         [](const auto& heap) { return heap.param; });

// Runs the work on a thread, and expects it to sleep in a system call until the device has finished.
void expect_to_wait_for(DeviceWork& device, long system_call, const std::function<void()>& work) {
  std::atomic<pid_t> thread_id = 0;
  std::atomic<bool> done = false;
  std::jthread thread([&] {
    thread_id = ::gettid();
    work();
    done = true;
  });
  EXPECT_TRUE(eventually([&] {
    return done ||
           (thread_id != 0 &&
            read_file(cat("/proc/self/task/", thread_id.load(), "/syscall")).starts_with(cat(system_call, " ")));
  }));
  EXPECT_FALSE(done);
  device.finish();
}

TEST_P(DmaPool, EachTensorIsOneDmaBufThatEveryHolderCanExport) {
  const Tensor tensor = filled(client, 5000, 'a', kDma);
  const Fd buffer = exported(tensor);
  EXPECT_TRUE(contains(read_file(cat("/proc/self/fdinfo/", buffer.get())), cat("exp_name:\t", GetParam())));
  EXPECT_EQ(::lseek(buffer.get(), 0, SEEK_END), 8192);
  EXPECT_NE(inode_of(exported(allocate(client, 1, kDma)).get()), inode_of(buffer.get()));
  MappedFile(buffer.get(), 0, 8192, MappedFile::Access::write).data()[4999] = std::byte{'z'};

  client.put("name", tensor.slice(0, 4998, {}));
  Process other([&](const Line&) {
    const Tensor got = daemon->connect().get("name").tensor();
    EXPECT_EQ(bytes_of(got), "az");
    EXPECT_EQ(got.offset(), 4998U);
    EXPECT_EQ(inode_of(exported(got).get()), inode_of(buffer.get()));
  });
  EXPECT_EQ(other.wait(), 0);
}

TEST_P(DmaPool, BuffersAreRecycledWithoutTheDaemonAndTrimmed) {
  const ino_t first = inode_of(exported(allocate(client, kMiB, kDma)).get());
  const std::uint64_t requests = client.status().requests;
  for (int round = 0; round < 20; ++round) EXPECT_EQ(inode_of(exported(allocate(client, kMiB, kDma)).get()), first);
  EXPECT_EQ(client.status().requests, requests + 1);
  EXPECT_EQ(pool().misses, 1U);
  EXPECT_EQ(client.trim("frames"), kMiB);
  // The client unmaps it at this next call.
  EXPECT_EQ(pool().reserved_bytes, 0U);
  std::istringstream maps(read_file("/proc/self/maps"));
  for (std::string line; std::getline(maps, line);)
    EXPECT_FALSE(contains(line, "/dmabuf") && contains(line, cat(" ", first, " "))) << line;
}

TEST_P(DmaPool, GuardsWaitForADevicesFences) {
  const Tensor tensor = allocate(client, 4096, kDma);
  DeviceWork reading(exported(tensor), false);
  tensor.read(Seconds(0)).close();
  EXPECT_ERROR(timeout, "a device is still working", tensor.write(kBrief));
  EXPECT_EQ(tensor.version(), 0U);
  expect_to_wait_for(reading, SYS_ioctl, [&] { tensor.write().close(); });

  DeviceWork writing(exported(tensor), true);
  EXPECT_ERROR(timeout, "a device is still working", tensor.read(Seconds(0)));
  expect_to_wait_for(writing, SYS_ioctl, [&] { tensor.read().close(); });
  DeviceWork again(exported(tensor), true);
  expect_to_wait_for(again, SYS_ioctl, [&] { std::ignore = tensor.clone({.memory = Memory::mem}); });
}

TEST_P(DmaPool, ATensorIsPublishedAndReusedOnlyAfterItsDevicesWork) {
  Tensor tensor = allocate(client, 4096, kDma);
  const ino_t busy = inode_of(exported(tensor).get());
  DeviceWork reading(exported(tensor), false);
  tensor.close();
  tensor = allocate(client, 4096, kDma);
  EXPECT_NE(inode_of(exported(tensor).get()), busy);
  reading.finish();
  EXPECT_TRUE(eventually([&] { return pool().buffers == 1; }));
  EXPECT_EQ(inode_of(exported(allocate(client, 4096, kDma)).get()), busy);

  DeviceWork writing(exported(tensor), true);
  expect_to_wait_for(writing, SYS_ppoll, [&] { client.put("name", tensor); });
  EXPECT_TRUE(client.contains("name"));
}

TEST_P(DmaPool, WhatADeadWriterHadIsNotRecycled) {
  Process writer([&](const Line& parent) {
    const Tensor tensor = allocate(daemon->connect(), 4096, kDma);
    parent.send();
    parent.receive();
  });
  writer.receive();
  EXPECT_EQ(pool().reserved_bytes, 4096U);
  writer.kill();
  EXPECT_TRUE(eventually([&] { return pool().reserved_bytes == 0; }));
}

TEST_P(DmaPool, ANameAHoldATicketAndAMessageSurviveTheDaemonsDeath) {
  client.put("name", filled(client, 4096, 'n', kDma));
  const Tensor held = filled(client, 4096, 'h', kDma);
  const std::string ticket = filled(client, 4096, 't', kDma).share();
  const Receiver receiver = daemon->connect().receiver("channel");
  client.sender("channel").send(filled(client, 4096, 'm', kDma));
  daemon->restart();
  EXPECT_TRUE(is_filled(receiver.recv(kPatient).tensor(), 'm'));
  EXPECT_TRUE(is_filled(daemon->connect().claim(ticket).tensor(), 't'));
  const Client fresh = daemon->connect();
  EXPECT_TRUE(is_filled(fresh.get("name").tensor(), 'n'));
  EXPECT_EQ(inode_of(exported(fresh.claim(held.share()).tensor()).get()), inode_of(exported(held).get()));
  EXPECT_EQ(allocate(fresh, 4096, kDma).memory(), Memory::dma);
}

TEST_P(DmaPool, AutoFallsBackAndAKindByNameDoesNot) {
  EXPECT_EQ(allocate(client, 1, {.memory = Memory::auto_}).memory(), Memory::dma);
  EXPECT_EQ(allocate(client, 1).memory(), Memory::shm);
  EXPECT_ERROR(out_of_memory, "can never fit in pool 'frames'", allocate(client, 97 * kMiB, kDma));
  if (GetParam() == std::string_view("udmabuf")) {
    EXPECT_ERROR(unsupported, "at most 64 MiB, not 65 MiB; raise /sys/module", allocate(client, 65 * kMiB, kDma));
    EXPECT_EQ(allocate(client, 65 * kMiB, {.memory = Memory::auto_}).memory(), Memory::mem);
  }
}

TEST(DmaPools, ADaemonWithoutPoolsInItsConfigHasOneForEachHeap) {
  SKIP_UNLESS(has_heap() && has_heap("udmabuf"), "system heap and udmabuf");
  const Daemon daemon("");
  const Client client = daemon.connect();
  EXPECT_EQ(allocate(client, 1).pool(), "default");
  for (const char* name : {"dma-system", "dma-udmabuf"})
    EXPECT_EQ(allocate(client, 1, {.pool = name}).memory(), Memory::dma);
  EXPECT_NE(allocate(client, 1, kDma).pool(), "dma-udmabuf");
}

TEST(DmaPools, AHeapThatIsMissingStopsTheDaemonAndSaysSo) {
  const TempDir folder;
  const std::string config = folder.write("t.toml", dma_config("heap = 'absent'"));
  for (const std::string& option : {std::string("--check-config"), cat("--socket=", folder / "s")}) {
    const Outcome outcome = run({program("tensord"), "--config", config, option});
    EXPECT_EQ(outcome.status, 1);
    EXPECT_TRUE(contains(outcome.err, "pool 'frames': there is no /dev/dma_heap/absent; "));
    if (has_heap()) {
      EXPECT_TRUE(contains(outcome.err, "'system'"));
    }
  }
}

TEST(DmaPools, AReaderOfManyBuffersKeepsFewDescriptors) {
  SKIP_UNLESS(has_heap(), "system heap");
  const Daemon daemon(dma_config());
  const Client writer = daemon.connect();
  constexpr int kNames = 200;
  for (int index = 0; index < kNames; ++index)
    writer.put(cat(index), filled(writer, 1, static_cast<char>(index), kDma));
  const Client reader = daemon.connect();
  const std::size_t before = open_descriptors(::getpid());
  for (int index = 0; index < kNames; ++index) {
    ASSERT_TRUE(is_filled(reader.get(cat(index)).tensor(), static_cast<char>(index)));
    ASSERT_LE(open_descriptors(::getpid()), before + 132);
  }
}

}  // namespace
}  // namespace tensord::test
