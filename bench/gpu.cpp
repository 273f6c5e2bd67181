// GPU pools beside the driver's own calls. It is a program of its own, because a process that uses CUDA cannot fork.

#include <fcntl.h>

#include "base/sizes.hpp"
#include "checkpoint.hpp"
#include "gpu_producers.hpp"
#include "harness.hpp"
#include "support/cuda_app.hpp"
#include "support/daemon.hpp"

namespace tensord::bench {
namespace {

const Placement kGpu{.device = "cuda:0"};

constexpr std::uint64_t kBatchBytes = 16 * kMiB;

struct Rig {
  test::OnGpu context;
  test::Daemon daemon{"[pool.gpu]\nmemory = 'cuda'\ncapacity = '3GiB'\n", test::export_cuda_driver};
  Client client = daemon.connect();
};

std::uint64_t file_size() { return std::filesystem::file_size(shared_checkpoint()); }

void* pinned_memory() {
  static void* const memory = [] {
    void* made = nullptr;
    CUDA(cuMemHostAlloc, &made, file_size(), 0);
    return made;
  }();
  return memory;
}

// The first time also makes staging buffers and warms the caches.
double second_of(const std::function<double()>& once) {
  once();
  return once();
}

double pinned_copy() {
  const test::OnGpu context;
  CUdeviceptr memory = 0;
  CUDA(cuMemAlloc_v2, &memory, file_size());
  const double seconds = second_of([&] {
    return seconds_for([&] {
      CUDA(cuMemcpyHtoDAsync_v2, memory, pinned_memory(), file_size(), nullptr);
      CUDA(cuStreamSynchronize, nullptr);
    });
  });
  CUDA(cuMemFree_v2, memory);
  return seconds;
}

double file_read() {
  const test::OnGpu context;
  return second_of([] {
    const Fd file(::open(shared_checkpoint().c_str(), O_RDONLY | O_CLOEXEC));
    auto* at = static_cast<std::byte*>(pinned_memory());
    return seconds_for([&] {
      for (ssize_t count = 0; (count = ::read(file.get(), at, 8 * kMiB)) > 0;) at += count;
    });
  });
}

void add_allocating() {
  measure("gpu allocate/tensord", [](State& state) {
    const Rig rig;
    const auto allocate = [&] { benchmark::DoNotOptimize(rig.client.empty({16 << 20}, DType::uint8, kGpu)); };
    allocate();
    for ([[maybe_unused]] auto pass : state) allocate();
  });
  measure("gpu allocate/`cuMemAlloc` + `cuMemFree`", [](State& state) {
    const test::OnGpu context;
    const auto allocate = CUDA_FUNCTION(cuMemAlloc_v2);
    const auto release = CUDA_FUNCTION(cuMemFree_v2);
    for ([[maybe_unused]] auto pass : state) {
      CUdeviceptr memory = 0;
      test::check_cuda(allocate(&memory, 16 << 20), "cuMemAlloc");
      release(memory);
    }
  });
  target("allocate and release 16 MiB, warm", "gpu allocate/tensord", Goal::speed_at_least, 1,
         "gpu allocate/`cuMemAlloc` + `cuMemFree`");
}

void add_attaching() {
  count("gpu attach/tensord", [] {
    const Rig rig;
    rig.client.load("model", shared_checkpoint(), {.placement = kGpu});
    return second_of([&] {
      // A new client imports and maps the segment afresh.
      const Client client = rig.daemon.connect();
      Bundle model;
      return seconds_for([&] { model = client.get("model").bundle(); });
    });
  });
  count("gpu attach/copy from pinned memory", pinned_copy);
  target("attach 1 GiB", "gpu attach/tensord", Goal::speed_at_least, 10, "gpu attach/copy from pinned memory");
  count("gpu attach/CUDA IPC", [] {
    const test::OnGpu context;
    const IpcProducer producer(file_size());
    return second_of([&] {
      const IpcHandles handles = producer.next();
      std::optional<IpcTensor> tensor;
      return seconds_for([&] { tensor.emplace(handles); });
    });
  });
  target("the same", "gpu attach/tensord", Goal::speed_at_least, 1, "gpu attach/CUDA IPC");
}

// The other process allocates a tensor and sends it when asked, and this one takes it and lets it go.
void add_passing() {
  measure("gpu pass/tensord", [](State& state) {
    const Rig rig;
    const Receiver receiver = rig.client.receiver("batches");
    const test::Process producer = start_producer({"tensord", rig.daemon.socket(), cat(kBatchBytes)});
    const auto pass = [&] {
      producer.send();
      benchmark::DoNotOptimize(receiver.recv(test::kPatient));
    };
    pass();
    for ([[maybe_unused]] auto each : state) pass();
  });
  measure("gpu pass/CUDA IPC, as `torch.multiprocessing` uses it", [](State& state) {
    const test::OnGpu context;
    const IpcProducer producer(kBatchBytes);
    const auto pass = [&] { const IpcTensor tensor(producer.next()); };
    pass();
    for ([[maybe_unused]] auto each : state) pass();
  });
  target("pass 16 MiB to another process", "gpu pass/tensord", Goal::speed_at_least, 1,
         "gpu pass/CUDA IPC, as `torch.multiprocessing` uses it");
}

void add_loading() {
  count("gpu load/tensord", [] {
    const Rig rig;
    return second_of([&] {
      const double seconds = seconds_for([&] { rig.client.load("model", shared_checkpoint(), {.placement = kGpu}); });
      rig.client.remove("model");
      rig.client.trim();
      return seconds;
    });
  });
  count("gpu load/the slower of `read` and a pinned copy", [] { return std::max(file_read(), pinned_copy()); });
  target("`load` of 1 GiB from the page cache", "gpu load/tensord", Goal::speed_at_least, 0.8,
         "gpu load/the slower of `read` and a pinned copy");
}

}  // namespace

void add_gpu() {
  produce_if_asked();
  if (!test::on_real_gpu()) {
    std::puts("TENSORD_TEST_GPU is not set, so this runs on the driver's double and its figures mean nothing.");
    ::setenv("CUDA_DOUBLE_MEMORY", cat(4 * kGiB).c_str(), 1);
  }
  add_allocating();
  add_attaching();
  add_passing();
  add_loading();
}

}  // namespace tensord::bench
