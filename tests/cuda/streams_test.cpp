// Stream order: what is queued on a buffer ends before it is published or reused, and nothing else is waited for.

#include <gtest/gtest-spi.h>

#include "cuda/rig.hpp"
#include "tensors/dlpack_abi.hpp"

namespace tensord::test {
namespace {

constexpr std::uint64_t kBytes = 2 * kMiB;

// What another process sees under the name, where none of this one's streams can be waited for.
bool is_filled_elsewhere(const Daemon& daemon, const std::string& name, char byte) {
  const auto check = [](const Arguments& arguments, const Line&) {
    EXPECT_TRUE(is_filled(on_host(connect_with_cuda(arguments[0]).get(arguments[1]).tensor()), arguments[2][0]));
  };
  return spawn(check, {daemon.socket(), name, std::string(1, byte)}).wait() == 0;
}

TEST_F(Cuda, PublishingWaitsForEachOfTheTensorsStreams) {
  CUstream own = new_stream();
  CUstream other = new_stream();
  const Tensor by_default = allocate(client, kBytes, kGpu);
  const Tensor by_own = allocate(client, kBytes, gpu_stream(own));
  const Tensor by_other = allocate(client, kBytes, gpu_stream(own));
  const Tensor by_thread = allocate(client, kBytes, gpu_stream(CU_STREAM_PER_THREAD));
  by_other.use_on(other);
  for (const auto& [tensor, stream] : {std::pair(by_default, CUstream{}), std::pair(by_own, own),
                                       std::pair(by_other, other), std::pair(by_thread, CU_STREAM_PER_THREAD)}) {
    queue_fill(tensor, 'w', stream);
    client.put("name", tensor);
    EXPECT_TRUE(is_filled_elsewhere(daemon, "name", 'w')) << stream;
  }
}

TEST_F(Cuda, TicketsAndGuardsAndCopiesShowFinishedWork) {
  CUstream stream = new_stream();
  const Tensor tensor = allocate(client, kBytes, gpu_stream(stream));
  // Another client's hold has its own streams.
  const Client other = daemon.connect();
  queue_fill(tensor, 'a', stream);
  const Tensor seen = other.claim(tensor.share()).tensor();
  EXPECT_TRUE(is_filled(on_host(seen), 'a'));
  {
    const WriteGuard guard = tensor.write();
    queue_fill(tensor, 'b', stream);
  }
  EXPECT_TRUE(is_filled(on_host(seen), 'b'));
  tensor.copy_from(filled(client, kBytes, 'c'));
  EXPECT_TRUE(is_filled(on_host(seen), 'c'));
}

TEST_F(Cuda, TestThatWaitsForItsOwnGateFailsAndDoesNotHang) {
  const auto wait_behind_gate = [] {
    CUstream stream = new_stream();
    const Gate gate(stream, Seconds(0.01));
    CUDA(cuStreamSynchronize, stream);
  };
  EXPECT_NONFATAL_FAILURE(wait_behind_gate(), "had not opened");
}

TEST_F(Cuda, PublishingAndReleasingWaitForNoOtherStream) {
  const Tensor tensor = client.zeros({100}, DType::uint8, gpu_stream(new_stream()));
  const Tensor warm = allocate(client, 100, kGpu);
  const Gate long_kernel(new_stream());
  client.put("name", tensor);
  allocate(client, 100, kGpu);
  EXPECT_TRUE(comes_to_use(client, 200));
}

TEST_F(Cuda, BufferIsNotReusedWhileAReadersKernelIsQueued) {
  CUstream stream = new_stream();
  client.put("input", filled(client, kBytes, 'a'), {.placement = kGpu});
  const Client reader = daemon.connect();
  const Tensor result = allocate(reader, kBytes, gpu_stream(stream));
  Tensor input = reader.get("input").tensor();
  input.use_on(stream);
  // Made beforehand, because mapping memory may wait for the device.
  allocate(client, kBytes, kGpu);
  Gate long_kernel(stream);
  queue_copy(result, input, stream);
  input.close();
  client.remove("input");

  CUstream writing = new_stream();
  const Tensor next = allocate(client, kBytes, gpu_stream(writing));
  queue_fill(next, 'b', writing);
  CUDA(cuStreamSynchronize, writing);
  EXPECT_EQ(client.pools().at(0).used_bytes, 3 * kBytes);
  long_kernel.finish();
  // The reader makes no further call.
  EXPECT_TRUE(comes_to_use(client, 2 * kBytes));
  EXPECT_TRUE(is_filled(on_host(result), 'a'));
}

TEST_F(Cuda, OwnBufferReturnsToTheCacheOnlyAfterItsKernel) {
  CUstream stream = new_stream();
  Tensor tensor = allocate(client, 4096, gpu_stream(stream));
  const void* address = tensor.raw_data();
  Gate long_kernel(stream);
  queue_fill(tensor, 'x', stream);
  tensor.close();
  const Tensor meanwhile = allocate(client, 4096, kGpu);
  EXPECT_NE(meanwhile.raw_data(), address);
  long_kernel.finish();
  EXPECT_TRUE(comes_to_use(client, 4096));
  // It does not keep its earlier stream.
  const Gate again(stream);
  EXPECT_EQ(allocate(client, 4096, kGpu).raw_data(), address);
  EXPECT_TRUE(comes_to_use(client, 4096));
}

TEST_F(Cuda, StreamThatJoinsWaitsForTheOthers) {
  CUstream producer = new_stream();
  CUstream consumer = new_stream();
  const Tensor source = allocate(client, 4096, gpu_stream(producer));
  const Tensor result = allocate(client, 4096, gpu_stream(consumer));
  queue_fill(source, 'p', producer);
  source.use_on(consumer);
  queue_copy(result, source, consumer);
  EXPECT_TRUE(is_filled(on_host(result), 'p'));
}

TEST_F(Cuda, CopyRunsBetweenItsSourcesEarlierAndLaterWork) {
  CUstream own = new_stream();
  CUstream copying = new_stream();
  const Tensor source = allocate(client, 4096, gpu_stream(own));
  queue_fill(source, 'a', own);
  Tensor copy = source.clone({.stream = copying});
  queue_fill(source, 'b', own);
  CUDA(cuStreamSynchronize, own);
  EXPECT_TRUE(is_filled(on_host(copy), 'a'));
  // The source does not need the copy's stream any more.
  copy.close();
  CUDA(cuStreamDestroy_v2, copying);
  client.put("name", source);
}

TEST_F(Cuda, ForeignGpuMemoryIsCopiedOnItsGpuAndDoneWithOnReturn) {
  CUdeviceptr memory = 0;
  CUDA(cuMemAlloc_v2, &memory, 4096);
  CUDA(cuMemsetD8Async, memory, 'f', 4096, nullptr);
  std::int64_t extent = 4096;
  DLManagedTensorVersioned managed{
      .version = dlpack::kVersion,
      .dl_tensor = {reinterpret_cast<void*>(memory), {dlpack::kCuda, 0}, 1, {1, 8, 1}, &extent}};
  Tensor foreign = from_dlpack(&managed);
  EXPECT_TRUE(foreign.is_external() && foreign.memory() == Memory::cuda && foreign.device() == "cuda:0");
  client.put("name", Bundle{{"gpu", foreign}, {"tied", foreign.slice(0, 1, {})}, {"host", numbers({2})}});
  const Tensor copy = client.tensor(foreign, {.stream = new_stream()});
  foreign.close();
  CUDA(cuMemFree_v2, memory);

  const Value value = client.get("name");
  EXPECT_EQ(value["gpu"].pool(), "gpu");
  EXPECT_EQ(value["host"].pool(), "default");
  EXPECT_EQ(value["tied"].data<std::uint8_t>(), value["gpu"].data<std::uint8_t>() + 1);
  EXPECT_EQ(copy.pool(), "gpu");
  EXPECT_TRUE(is_filled(on_host(value["gpu"]), 'f') && is_filled(on_host(copy), 'f'));
}

TEST_F(Cuda, CaptureRefusesAPublishAndPostponesARelease) {
  CUstream stream = new_stream();
  const Tensor kept = allocate(client, 256, gpu_stream(stream));
  Tensor collected = allocate(client, 256, gpu_stream(stream));
  Tensor unrelated = client.zeros({256}, DType::uint8, gpu_stream(new_stream()));
  CUDA(cuStreamBeginCapture_v2, stream, CU_STREAM_CAPTURE_MODE_GLOBAL);
  queue_fill(kept, 'x', stream);
  EXPECT_ERROR(invalid_argument, "being captured", client.put("name", kept));
  EXPECT_ERROR(invalid_argument, "being captured", kept.clone());
  EXPECT_TRUE(kept.writable());
  EXPECT_TRUE(contains(to_string(kept), "<unreadable>"));
  collected.close();
  unrelated.close();
  // The refused clone's buffer is on the default stream, so two remain.
  EXPECT_TRUE(comes_to_use(client, 512));
  CUgraph graph = nullptr;
  EXPECT_EQ(CUDA_FUNCTION(cuStreamEndCapture)(stream, &graph), CUDA_SUCCESS);
  EXPECT_TRUE(comes_to_use(client, 256));
  client.put("name", kept);
}

TEST_F(Cuda, StreamOfAnotherGpuIsRefused) {
  NEEDS_TWO_GPUS();
  CUstream foreign = [] {
    const OnGpu second(1);
    return new_stream();
  }();
  EXPECT_ERROR(invalid_argument, "not one of cuda:0's", allocate(client, 1, gpu_stream(foreign)));
  EXPECT_ERROR(invalid_argument, "not one of cuda:0's", allocate(client, 1, kGpu).use_on(foreign));
}

TEST_F(Cuda, WarmAllocationMakesNoDriverCall) {
  ONLY_ON_THE_DOUBLE();
  for (const Placement& placement : {kGpu, gpu_stream(new_stream()), Placement{.pool = "gpu"}}) {
    allocate(client, kBytes, placement);
    const std::uint64_t calls = driver_calls();
    const Tensor tensor = allocate(client, kBytes, placement);
    EXPECT_EQ(driver_calls(), calls);
  }
}

TEST_F(Cuda, HostTensorIsSharedAndPinnedAtOnce) {
  const Tensor tensor = filled(client, kBytes, 'a');
  EXPECT_FALSE(tensor.is_pinned());
  ASSERT_TRUE(tensor.pin());
  EXPECT_TRUE(tensor.pin() && tensor.slice(0, 1, {}).is_pinned());
  EXPECT_TRUE(is_filled(on_host(tensor.to(kGpu)), 'a'));

  // A copy into pinned memory runs later, so publishing waits for it too.
  CUstream stream = new_stream();
  const Tensor result = allocate(client, kBytes, gpu_stream(stream));
  queue_fill(result, 'b', stream);
  tensor.use_on(stream);
  CUDA(cuMemcpyDtoHAsync_v2, tensor.mutable_raw_data(), device_pointer(result.raw_data()), kBytes, stream);
  client.put("name", tensor);
  EXPECT_TRUE(is_filled(daemon.connect().get("name").tensor(), 'b'));
  EXPECT_ERROR(unsupported, "only shm", result.pin());
  EXPECT_ERROR(unsupported, "only shm", numbers({1}).pin());
}

TEST_F(Cuda, PinnedMemoryIsCopiedInOnePieceAndDoneWithOnReturn) {
  ONLY_ON_THE_DOUBLE();
  const Tensor tensor = filled(client, 16 * kMiB, 'a');
  ASSERT_TRUE(tensor.pin());
  const std::uint64_t uploads = driver_calls("cuMemcpyHtoDAsync_v2");
  const Tensor copy = tensor.to(kGpu);
  EXPECT_EQ(driver_calls("cuMemcpyHtoDAsync_v2"), uploads + 1);
  std::memset(tensor.mutable_raw_data(), 'b', tensor.nbytes());
  tensor.copy_from(copy);
  EXPECT_TRUE(is_filled(tensor, 'a'));
}

TEST_F(Cuda, ReaderWhoseDriverCannotPinGoesOnUnpinned) {
  ONLY_ON_THE_DOUBLE();
  client.put("name", filled(client, 4096, 'a'));
  const auto read = [](const Arguments& arguments, const Line&) {
    const Tensor tensor = connect_with_cuda(arguments[0]).get("name").tensor();
    EXPECT_EQ(tensor.pin(), arguments[1] == "can");
    EXPECT_EQ(tensor.is_pinned(), arguments[1] == "can");
    EXPECT_TRUE(is_filled(on_host(tensor.to(kGpu)), 'a'));
  };
  EXPECT_EQ(spawn(read, {daemon.socket(), "can"}).wait(), 0);
  EXPECT_EQ(spawn(read, {daemon.socket(), "cannot"}, {"CUDA_DOUBLE_LACKS=113"}).wait(), 0);
}

}  // namespace
}  // namespace tensord::test
