// What only a real driver can settle, and what would matter most if it failed. The packed folder runs these first.

#include <csignal>

#include "cuda/rig.hpp"

namespace tensord::test {
namespace {

void publish_model(const Arguments& arguments, const Line& /*parent*/) {
  connect_with_cuda(arguments[0]).put("model", numbers({2}, 7), {.placement = kGpu});
}

void read_model(const Arguments& arguments, const Line& /*parent*/) {
  EXPECT_EQ(elements(connect_with_cuda(arguments[0]).get("model").tensor()), (Ints{7, 8}));
}

// This process never starts the driver, so between the children the GPU has no context at all.
TEST(FirstContact, AValueOutlivesEveryContextOnItsGpuAndTheDaemon) {
  Daemon daemon(gpu_config(), export_cuda_driver);
  ASSERT_EQ(spawn(publish_model, {daemon.socket()}).wait(), 0);
  EXPECT_EQ(spawn(read_model, {daemon.socket()}).wait(), 0);
  daemon.restart();
  EXPECT_EQ(spawn(read_model, {daemon.socket()}).wait(), 0);
}

// Each value takes more than half of the GPU.
class FirstContactWithAFullGpu : public testing::Test {
 protected:
  void SetUp() override {
    std::size_t free = 80 * kMiB;
    std::size_t total = 0;
    if (on_real_gpu()) CUDA(cuMemGetInfo_v2, &free, &total);
    smaller = free * 55 / 100;
    larger = free * 62 / 100;
    client.put("large", allocate(client, smaller, kGpu));
  }

  static void read_and_idle(const Arguments& arguments, const Line& parent) {
    const Client reader = connect_with_cuda(arguments[0]);
    std::ignore = reader.get("large");
    parent.send();
    parent.receive();
  }

  Daemon daemon{gpu_config("100%"), with_driver({cat("CUDA_DOUBLE_MEMORY=", 80 * kMiB)})};
  Client client = connect_with_cuda(daemon.socket());
  OnGpu context;
  std::uint64_t smaller = 0;
  std::uint64_t larger = 0;
};

TEST_F(FirstContactWithAFullGpu, ALargeValueCanBeReplacedAlthoughItsWriterAndAnIdleReaderHadItMapped) {
  const Process reader = spawn(read_and_idle, {daemon.socket()});
  reader.receive();
  client.remove("large");
  EXPECT_EQ(allocate(client, larger, kGpu).nbytes(), larger);
}

TEST_F(FirstContactWithAFullGpu, AStoppedReaderIsNamedAndItsMemoryCountsUntilItGoesOn) {
  Process reader = spawn(read_and_idle, {daemon.socket()});
  reader.receive();
  reader.stop();
  client.remove("large");
  EXPECT_ERROR(out_of_memory, cat("still mapped by pid ", reader.pid()), allocate(client, larger, kGpu));
  EXPECT_GE(client.pools().at(0).reserved_bytes, smaller);
  reader.signal(SIGCONT);
  EXPECT_EQ(allocate(client, larger, {.device = "cuda:0", .timeout = kPatient}).nbytes(), larger);
}

bool is_fit_for_rdma(const Tensor& tensor) {
  int capable = 0;
  CUDA(cuPointerGetAttribute, &capable, CU_POINTER_ATTRIBUTE_IS_GPU_DIRECT_RDMA_CAPABLE,
       device_pointer(tensor.raw_data()));
  return capable != 0;
}

TEST(FirstContact, MemoryIsFitForRdmaWhereTheGpuAllowsIt) {
  const Daemon daemon(gpu_config(), export_cuda_driver);
  const OnGpu context;
  int allowed = 0;
  CUDA(cuDeviceGetAttribute, &allowed, CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED, 0);
  EXPECT_EQ(is_fit_for_rdma(allocate(daemon.connect(), 1, kGpu)), allowed != 0);
  if (on_real_gpu()) return;
  for (const char* obstacle : {"CUDA_DOUBLE_LACKS=110", "CUDA_DOUBLE_FAIL=cuMemCreate:1:800"})
    EXPECT_FALSE(is_fit_for_rdma(allocate(Daemon(gpu_config(), with_driver({obstacle})).connect(), 1, kGpu)));
}

TEST(FirstContact, APeerGpuCanReadATensorAndCopiesBetweenPeersPassNoHostMemory) {
  NEEDS_TWO_GPUS();
  const Daemon daemon(gpu_config("64MiB", "[pool.second]\nmemory = 'cuda'\ndevice = 'cuda:1'\ncapacity = '8MiB'"),
                      export_cuda_driver);
  const auto use_peers = [](const Arguments& arguments, const Line&) {
    const Client client = connect_with_cuda(arguments[0]);
    const Tensor first = client.tensor(numbers({2}, 7), kGpu);
    const OnGpu second(1);
    int are_peers = 0;
    CUDA(cuDeviceCanAccessPeer, &are_peers, 1, 0);
    const std::uint64_t downloads = on_real_gpu() ? 0 : driver_calls("cuMemcpyDtoHAsync_v2");
    const Tensor moved = first.to({.device = "cuda:1"});
    EXPECT_EQ(on_real_gpu() ? 0 : driver_calls("cuMemcpyDtoHAsync_v2"), downloads);
    EXPECT_EQ(elements(moved), (Ints{7, 8}));
    if (are_peers == 0) return;
    // As torch would, on the GPU that does not own the source.
    const Tensor target = client.zeros({2}, DType::int32, {.device = "cuda:1"});
    queue_copy(target, first, nullptr);
    EXPECT_EQ(elements(target), (Ints{7, 8}));
  };
  EXPECT_EQ(spawn(use_peers, {daemon.socket()}, {"CUDA_DOUBLE_PEERS=1"}).wait(), 0);
}

}  // namespace
}  // namespace tensord::test
