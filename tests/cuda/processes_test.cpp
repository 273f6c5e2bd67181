// GPU memory across forks, deaths and different views of the machine.

#include "cuda/rig.hpp"

namespace tensord::test {
namespace {

const std::string kTwoGpus =
    gpu_config("64MiB", "[pool.second]\nmemory = 'cuda'\ndevice = 'cuda:1'\ncapacity = '8MiB'");

TEST_F(Cuda, ServerConnectsAndThenForksWorkersThatUseCuda) {
  client.put("weights", numbers({3}), {.placement = kGpu});
  const auto serve = [](const Arguments& arguments, const Line&) {
    const Client server = connect_with_cuda(arguments[0]);
    server.put("host", server.zeros({4}, DType::int32));
    EXPECT_EQ(server.info("weights").pool, "gpu");
    int count = 0;
    EXPECT_EQ(CUDA_FUNCTION(cuDeviceGetCount)(&count), CUDA_ERROR_NOT_INITIALIZED);
    const auto work = [&](const Line&) {
      EXPECT_EQ(elements(server.get("weights").tensor().clone()), (Ints{0, 1, 2}));
    };
    for (int worker = 0; worker < 2; ++worker) EXPECT_EQ(Process(work).wait(), 0);
  };
  EXPECT_EQ(spawn(serve, {daemon.socket()}).wait(), 0);
}

TEST_F(Cuda, ChildOfAProcessThatUsesCudaKeepsOnlyItsHostTensors) {
  Tensor gpu = client.tensor(numbers({2}), kGpu);
  const Tensor host = client.tensor(numbers({2}));
  ASSERT_TRUE(host.pin());
  Process child([&](const Line& parent) {
    const std::uint64_t calls = on_real_gpu() ? 0 : driver_calls();
    EXPECT_ERROR(unsupported, "fork first", on_host(gpu));
    EXPECT_ERROR(unsupported, "fork first", client.put("name", gpu));
    EXPECT_ERROR(unsupported, "fork first", allocate(client, 1, kGpu));
    EXPECT_EQ(ints(host.clone()), (Ints{0, 1}));
    parent.send();
    parent.receive();
    // One of these has the id that the GPU tensor's hold has in the parent.
    const std::array later{allocate(client, 1), allocate(client, 1), allocate(client, 1)};
    gpu.close();
    for (const Tensor& tensor : later) EXPECT_EQ(client.claim(tensor.share()).tensor().nbytes(), 1U);
    client.close();
    EXPECT_EQ(on_real_gpu() ? 0 : driver_calls(), calls);
  });
  child.receive();
  EXPECT_EQ(gpu.ref_count(), 1U);
  child.send();
  EXPECT_EQ(child.wait(), 0);
  EXPECT_EQ(elements(gpu), (Ints{0, 1}));
}

TEST_F(Cuda, ProcessesThatNumberTheGpusDifferentlyEachSeeTheRightOne) {
  NEEDS_TWO_GPUS();
  const Daemon two(kTwoGpus, export_cuda_driver);
  const Client own = two.connect();
  const Tensor moved = own.tensor(numbers({2}, 7), kGpu).to({.device = "cuda:1"});
  EXPECT_EQ(moved.pool(), "second");
  EXPECT_EQ(moved.clone().device(), "cuda:1");
  EXPECT_ERROR(invalid_argument, "not cuda:0 in this process",
               allocate(own, 1, {.pool = "second", .device = "cuda:0"}));
  EXPECT_ERROR(unsupported, "no pool on cuda:1", allocate(client, 1, {.device = "cuda:1"}));
  EXPECT_ERROR(unsupported, "there is no cuda:99", allocate(client, 1, {.device = "cuda:99"}));
  {
    const OnGpu second(1);
    EXPECT_EQ(allocate(own, 1, {.device = "cuda"}).pool(), "second");
  }
  own.put("name", moved);

  const auto sees_it_first = [](const Arguments& arguments, const Line&) {
    const Client other = connect_with_cuda(arguments[0]);
    const Tensor tensor = other.get("name").tensor();
    EXPECT_EQ(tensor.device(), "cuda:0");
    EXPECT_EQ(elements(tensor), (Ints{7, 8}));
    EXPECT_EQ(allocate(other, 1, kGpu).pool(), "second");
  };
  EXPECT_EQ(spawn(sees_it_first, {two.socket()}, {"CUDA_VISIBLE_DEVICES=1,0"}).wait(), 0);
  EXPECT_EQ(spawn(sees_it_first, {two.socket()}, {"CUDA_VISIBLE_DEVICES=1"}).wait(), 0);
  const auto cannot_see_it = [](const Arguments& arguments, const Line&) {
    const Client other = connect_with_cuda(arguments[0]);
    EXPECT_ERROR(unsupported, arguments[1], other.get("name"));
    EXPECT_TRUE(eventually([&] { return other.clients("name").size() == 1; }));
  };
  EXPECT_EQ(spawn(cannot_see_it, {two.socket(), "cannot see GPU-"}, {"CUDA_VISIBLE_DEVICES=0"}).wait(), 0);
  EXPECT_EQ(spawn(cannot_see_it, {two.socket(), "finds none"}, {"CUDA_VISIBLE_DEVICES="}).wait(), 0);
}

TEST_F(Cuda, MemoryThatADeadWriterHadIsNotRecycled) {
  const Tensor neighbour = allocate(client, 256, kGpu);
  const auto write = [](const Arguments& arguments, const Line& parent) {
    const Client writer = connect_with_cuda(arguments[0]);
    const Tensor known = writer.claim(arguments[1]).tensor();
    const Tensor own = allocate(writer, 4096, kGpu);
    parent.send(cat(own.data<std::uint8_t>() - known.data<std::uint8_t>()));
    parent.receive();
  };
  Process writer = spawn(write, {daemon.socket(), neighbour.share()});
  const std::int64_t distance = std::stoll(writer.receive());
  ASSERT_TRUE(distance > 0 && distance < std::int64_t{kMiB});
  writer.kill();
  ASSERT_TRUE(comes_to_use(client, 256));

  std::vector<Tensor> later(20);
  for (Tensor& tensor : later) tensor = client.zeros({4096}, DType::uint8, kGpu);
  // The dead process's kernel runs only now.
  CUDA(cuMemsetD8Async, device_pointer(neighbour.raw_data()) + distance, 'x', 4096, nullptr);
  for (const Tensor& tensor : later) EXPECT_TRUE(is_filled(on_host(tensor), 0));
}

TEST_F(Cuda, WriteToAReadOnlyTensorEndsCudaInThatProcessAndHarmsNobodyElse) {
  client.put("name", filled(client, 4096, 'a'), {.placement = kGpu});
  const auto misbehave = [](const Arguments& arguments, const Line& parent) {
    const Client reader = connect_with_cuda(arguments[0]);
    const OnGpu current;
    Tensor own = allocate(reader, 2 * kMiB, kGpu);
    const Tensor tensor = reader.get("name").tensor();
    // A real driver may refuse a memset at once, where it could not refuse a kernel.
    if (CUDA_FUNCTION(cuMemsetD8Async)(device_pointer(tensor.raw_data()), 'x', 4096, nullptr) != CUDA_SUCCESS)
      return parent.send("refused");
    EXPECT_ERROR(system, "CUDA", reader.put("own", own));
    EXPECT_FALSE(reader.contains("own"));
    own.close();
    parent.send("faulted");
    parent.receive();
    Client(reader).close();
  };
  Process other = spawn(misbehave, {daemon.socket()});
  // Nothing proves that its work has ended, so it keeps what it has released.
  if (other.receive() == "faulted") {
    EXPECT_EQ(client.pools().at(0).used_bytes, 2 * kMiB + 4096);
    other.send();
  }
  EXPECT_EQ(other.wait(), 0);
  EXPECT_TRUE(comes_to_use(client, 4096));
  EXPECT_TRUE(is_filled(on_host(client.get("name").tensor()), 'a'));
}

TEST_F(Cuda, FailureOfAnyStepOfMappingLeavesNothingBehind) {
  ONLY_ON_THE_DOUBLE();
  client.put("name", numbers({2}), {.placement = kGpu});
  const std::uint64_t objects = driver_objects();
  for (const char* step : {"cuMemImportFromShareableHandle", "cuMemAddressReserve", "cuMemMap", "cuMemSetAccess"}) {
    Client reader = daemon.connect();
    fail_driver_call(step, 1, CUDA_ERROR_UNKNOWN);
    EXPECT_ERROR(system, cat(step, " gave error 999"), reader.get("name"));
    EXPECT_EQ(driver_objects(), objects);
    EXPECT_EQ(elements(reader.get("name").tensor()), (Ints{0, 1}));
    reader.close();
    EXPECT_TRUE(eventually([&] { return driver_objects() == objects; }));
  }
}

TEST_F(Cuda, TrimmedMemoryIsUnmapped) {
  ONLY_ON_THE_DOUBLE();
  const std::uint64_t objects = driver_objects();
  allocate(client, 4 * kMiB, kGpu);
  EXPECT_GT(driver_objects(), objects);
  EXPECT_EQ(client.trim("gpu"), 4 * kMiB);
  EXPECT_EQ(client.pools().at(0).reserved_bytes, 0U);
  EXPECT_TRUE(eventually([&] { return driver_objects() == objects; }));
}

}  // namespace
}  // namespace tensord::test
