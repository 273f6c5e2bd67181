// Host memory does not wait for a GPU's driver, or fail with it.

#include <csignal>

#include "base/at_exit.hpp"
#include "cuda/rig.hpp"
#include "daemon/raw_client.hpp"

namespace tensord::test {
namespace {

void expect_host_memory_to_work(const Client& client) {
  client.put("host", filled(client, 4 * kMiB, 'h'));
  EXPECT_TRUE(is_filled(client.get("host").tensor(), 'h'));
  client.remove("host");
  EXPECT_GE(client.trim("default"), 4 * kMiB);
}

TEST(CudaStart, HostMemoryIsServedWhileTheDriverStartsAndAGpuAllocationWaitsForIt) {
  ONLY_ON_THE_DOUBLE();
  for (const std::string& config : {std::string(), gpu_config()}) {
    HeldCall init("cuInit");
    const Daemon daemon(config, with_driver({init.setting()}));
    const Client client = connect_with_cuda(daemon.socket());
    ASSERT_TRUE(init.is_reached());
    expect_host_memory_to_work(client);
    const Receiver receiver = daemon.connect().receiver("channel");
    const Sender sender = client.sender("channel");
    sender.send(numbers({1}));

    auto on_gpu = std::async(std::launch::async, [&] { return client.tensor(numbers({2}, 7), kGpu); });
    auto pools = std::async(std::launch::async, [&] { return daemon.connect().pools().size(); });
    EXPECT_TRUE(comes_to_wait(client, 2));
    expect_host_memory_to_work(client);
    init.release();
    sender.send(on_gpu.get());
    EXPECT_GE(pools.get(), 2U);
    EXPECT_EQ(ints(receiver.recv(kPatient).tensor()), Ints{0});
    EXPECT_EQ(elements(receiver.recv(kPatient).tensor()), (Ints{7, 8}));
  }
}

TEST(CudaStart, AClientOfTheFirstReleaseIsWelcomedWithAllPools) {
  ONLY_ON_THE_DOUBLE();
  HeldCall init("cuInit");
  const Daemon daemon("", with_driver({init.setting()}));
  const Client observer = daemon.connect();
  auto welcome = std::async(std::launch::async, [&] { return RawClient(daemon).welcome; });
  EXPECT_TRUE(eventually([&] { return observer.status().clients == 1; }));
  init.release();
  EXPECT_EQ(welcome.get().pools.back().name, "cuda1");
}

TEST(CudaStart, ARestartServesWhatIsOnTheGpuBeforeTheDriverHasStarted) {
  ONLY_ON_THE_DOUBLE();
  for (const std::string& config : {std::string(), gpu_config()}) {
    HeldCall init("cuInit");
    init.release();
    Daemon daemon(config, with_driver({init.setting()}));
    const Client client = connect_with_cuda(daemon.socket());
    client.put("model", numbers({2}, 7), {.placement = kGpu});
    const std::size_t pools = client.pools().size();
    init.hold();
    daemon.restart();
    ASSERT_TRUE(init.is_reached());
    EXPECT_EQ(elements(daemon.connect().get("model").tensor()), (Ints{7, 8}));
    expect_host_memory_to_work(client);
    init.release();
    EXPECT_EQ(allocate(client, 8 * kMiB, kGpu).pool(), client.info("model").pool);
    EXPECT_EQ(client.pools().size(), pools);
  }
}

TEST(CudaStart, ADaemonStopsWhileItsDriverHangs) {
  ONLY_ON_THE_DOUBLE();
  const HeldCall init("cuInit");
  Daemon daemon("", with_driver({init.setting()}));
  ASSERT_TRUE(init.is_reached());
  daemon.keeper().signal(SIGTERM);
  EXPECT_EQ(daemon.keeper().wait(), 0);
}

TEST(CudaStart, ADriverThatFailsAtFirstIsWarnedOfAndTriedAgain) {
  ONLY_ON_THE_DOUBLE();
  for (const std::string& config : {std::string(), gpu_config()}) {
    const Daemon daemon(config, with_driver({"CUDA_DOUBLE_FAIL=cuInit:1:999"}));
    const Client client = connect_with_cuda(daemon.socket());
    expect_host_memory_to_work(client);
    EXPECT_TRUE(eventually([&] { return bool(contains(daemon.log(), "for now: the NVIDIA driver does not start")); }));
    EXPECT_TRUE(eventually([&] { return bool(contains(daemon.log(), " of cuda")); }));
    EXPECT_EQ(elements(client.tensor(numbers({2}, 7), kGpu)), (Ints{7, 8}));
  }
}

TEST(CudaStart, HostMemoryIsCommittedWhileEveryGpuAllocationHangs) {
  ONLY_ON_THE_DOUBLE();
  HeldCall create("cuMemCreate");
  create.release();
  const Daemon daemon(gpu_config(), with_driver({create.setting()}));
  const Client client = connect_with_cuda(daemon.socket());
  ASSERT_EQ(client.pools().size(), 2U);
  create.hold();
  // More than the daemon has workers.
  std::array<std::future<Tensor>, 10> allocations;
  for (auto& one : allocations) one = std::async(std::launch::async, [&] { return allocate(client, 2 * kMiB, kGpu); });
  EXPECT_TRUE(comes_to_wait(client, allocations.size()));
  expect_host_memory_to_work(client);
  create.release();
  for (auto& one : allocations) EXPECT_EQ(one.get().nbytes(), 2 * kMiB);
}

TEST_F(Cuda, HostTensorsOfAClientDoNotWaitWhileItsDriverMapsOrUnmaps) {
  ONLY_ON_THE_DOUBLE();
  for (const char* function : {"cuDevicePrimaryCtxRetain", "cuMemSetAccess", "cuMemUnmap"}) {
    HeldCall call(function);
    const auto work = [](const Arguments& arguments, const Line& parent) {
      const Client own = connect_with_cuda(arguments[0]);
      std::thread on_gpu([&] {
        allocate(own, 4 * kMiB, kGpu);
        own.trim("gpu");
      });
      parent.receive();
      expect_host_memory_to_work(own);
      parent.send("done");
      on_gpu.join();
    };
    Process child = spawn(work, {daemon.socket()}, {call.setting()});
    ASSERT_TRUE(call.is_reached()) << function;
    child.send();
    EXPECT_EQ(child.receive(), "done");
    call.release();
    EXPECT_EQ(child.wait(), 0);
  }
}

}  // namespace
}  // namespace tensord::test
