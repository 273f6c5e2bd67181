// How the client takes turns with a device. A mapper that stands in for one is laid over real shared memory.

#include <atomic>
#include <thread>

#include "memory/mappers.hpp"
#include "memory/shm/shm_mapper.hpp"
#include "support/tensors.hpp"

namespace tensord::test {
namespace {

struct Device {
  std::atomic<bool> busy = false;
  std::atomic<int> waiters = 0;
  std::string accesses;
  bool refuses_access = false;

  void finish() {
    busy = false;
    busy.notify_all();
  }
};

Device* device = nullptr;

class DeviceFence final : public memory::Fence {
 public:
  bool complete() override { return !device->busy; }
  void wait() override {
    ++device->waiters;
    device->busy.wait(true);
  }
};

class DeviceMapping final : public memory::Mapping {
 public:
  explicit DeviceMapping(std::unique_ptr<Mapping> host) : host_(std::move(host)) {}

  [[nodiscard]] std::byte* data() const override { return host_->data(); }
  [[nodiscard]] bool shared_with_device() const override { return true; }
  void begin_access(bool write) override {
    if (test::device->refuses_access) fail(Code::system, "the device is gone");
    test::device->accesses += write ? "(write" : "(read";
  }
  void end_access(bool write) noexcept override { test::device->accesses += write ? " written)" : " read)"; }
  std::unique_ptr<memory::Fence> fence() noexcept override {
    return test::device->busy ? std::make_unique<DeviceFence>() : nullptr;
  }

 private:
  std::unique_ptr<Mapping> host_;
};

class SharedWithDevice final : public memory::Mapper {
 public:
  [[nodiscard]] std::unique_ptr<memory::Mapping> map(Fd segment, const memory::SegmentFacts& facts) const override {
    return std::make_unique<DeviceMapping>(memory::shm_mapper().map(std::move(segment), facts));
  }
};

class Fences : public testing::Test {
 protected:
  Fences() {
    device = &state;
    memory::install_mapper(Memory::shm, []() -> const memory::Mapper& {
      static constexpr SharedWithDevice kMapper;
      return kMapper;
    });
    client = daemon.connect();
  }
  ~Fences() override { state.finish(); }

  Device state;
  Daemon daemon;
  Client client;
};

TEST_F(Fences, PublishingWaitsForTheDevice) {
  const Tensor tensor = allocate(client, 100);
  const auto published = [&] { return client.status().names + client.status().tickets; };
  for (const bool by_name : {true, false}) {
    const std::uint64_t before = published();
    state.waiters = 0;
    state.busy = true;
    std::jthread publisher([&] { by_name ? void(client.put("name", tensor)) : void(tensor.share()); });
    EXPECT_TRUE(eventually([&] { return state.waiters == 1; }));
    EXPECT_EQ(published(), before);
    state.finish();
    publisher.join();
    EXPECT_EQ(published(), before + 1);
  }
}

TEST_F(Fences, BufferIsNotReusedBeforeItsFenceCompletes) {
  Tensor tensor = allocate(client, 4096);
  const void* address = tensor.raw_data();
  state.busy = true;
  tensor.close();
  EXPECT_EQ(state.waiters, 0);
  const Tensor meanwhile = allocate(client, 4096);
  EXPECT_NE(meanwhile.raw_data(), address);
  EXPECT_EQ(client.pools().at(0).buffers, 2U);
  state.finish();
  // The client makes no call, so that another's shows that it need not.
  EXPECT_TRUE(eventually([&] { return daemon.pool().buffers == 1; }));
  EXPECT_EQ(allocate(client, 4096).raw_data(), address);
}

TEST_F(Fences, AllocationInAFullPoolWaitsForTheClientsOwnFences) {
  const Daemon small(pool_config("4MiB"));
  const Client own = small.connect();
  Tensor tensor = allocate(own, 4 * kMiB);
  state.busy = true;
  tensor.close();
  EXPECT_ERROR(out_of_memory, "no room", allocate(own, 4 * kMiB));
  const std::jthread finisher([&] {
    EXPECT_TRUE(eventually([&] { return state.waiters == 1 || small.connect().status().waiting == 1; }));
    state.finish();
  });
  EXPECT_EQ(allocate(own, 4 * kMiB, {.timeout = Seconds(10)}).nbytes(), 4 * kMiB);
}

TEST_F(Fences, ClosingTheClientWaitsForThem) {
  const Client observer = daemon.connect();
  state.busy = true;
  allocate(client, 4096);
  const std::jthread closer([&] { client.close(); });
  EXPECT_TRUE(eventually([&] { return state.waiters == 1; }));
  EXPECT_EQ(observer.pools().at(0).used_bytes, 4096U);
  state.finish();
  EXPECT_TRUE(comes_to_use(observer, 0));
}

TEST_F(Fences, GuardsAndCopiesBracketTheirAccess) {
  const Tensor tensor = allocate(client, 100);
  WriteGuard guard = tensor.write();
  EXPECT_EQ(state.accesses, "(write");
  guard.close();
  tensor.read().close();
  EXPECT_EQ(std::exchange(state.accesses, ""), "(write written)(read read)");
  const Tensor clone = tensor.clone();
  EXPECT_EQ(std::exchange(state.accesses, ""), "(write(read read) written)");
  client.put("name", tensor);
  tensor.read().close();
  EXPECT_EQ(state.accesses, "(read read)");
}

TEST_F(Fences, GuardThatTheDeviceRefusesLeavesNoLockAndEndsNoAccess) {
  const Tensor tensor = allocate(client, 100);
  state.refuses_access = true;
  EXPECT_ERROR(system, "device is gone", tensor.write());
  EXPECT_ERROR(system, "device is gone", tensor.read());
  EXPECT_EQ(state.accesses, "");
  EXPECT_EQ(tensor.ref_count(), 1U);
  state.refuses_access = false;
  tensor.write(Seconds(0)).close();
}

}  // namespace
}  // namespace tensord::test
