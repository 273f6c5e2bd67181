#include "memory/cuda/gpu.hpp"

#include <atomic>

#include "base/fail.hpp"
#include "memory/cuda/context_fence.hpp"
#include "memory/cuda/cuda_mapper.hpp"
#include "memory/cuda/mappings.hpp"
#include "memory/cuda/staging.hpp"
#include "memory/cuda/stream_fence.hpp"

namespace tensord::memory::cuda {
namespace {

CUcontext primary_context(int ordinal) {
  CUcontext context = nullptr;
  TENSORD_CUDA(cuDevicePrimaryCtxRetain, &context, device_at(ordinal));
  return context;
}

class DriverGpu final : public Device {
 public:
  explicit DriverGpu(const DeviceInfo& info)
      : info_(info), context_(primary_context(info.ordinal)), staging_(context_), all_streams_(context_) {}

  [[nodiscard]] const DeviceMapper& kind() const override { return cuda_mapper(); }
  [[nodiscard]] const DeviceInfo& info() const override { return info_; }

  std::unique_ptr<Mapping> map(Fd segment, std::uint64_t size, bool writable) override {
    const InContext scope(context_);
    return map_segment(context_, *this, std::move(segment), size, writable);
  }

  std::unique_ptr<PageLock> page_lock(std::byte* mapping, std::uint64_t size, bool writable) override {
    const InContext scope(context_);
    return lock_pages(context_, mapping, size, writable);
  }

  void require_own(Stream stream) override {
    // Remembered, so that a warm allocation on a stream makes no driver call.
    std::atomic<Stream>& known = own_streams_[reinterpret_cast<std::uintptr_t>(stream) % own_streams_.size()];
    if (is_default(stream) || known.load(std::memory_order_relaxed) == stream) return;
    const InContext scope(context_);
    CUcontext context = nullptr;
    if (driver().cuStreamGetCtx(native(stream), &context) != CUDA_SUCCESS || context != context_) {
      fail(Code::invalid_argument, "the stream is not one of cuda:", info_.ordinal,
           "'s primary context; give a stream of the tensor's device");
    }
    known.store(stream, std::memory_order_relaxed);
  }

  void require_running(Stream stream) override {
    const InContext scope(context_);
    require_not_capturing(stream);
  }

  bool is_capturing(Stream stream) override {
    const InContext scope(context_);
    return stream != kAllStreams && cuda::is_capturing(stream);
  }

  void order(Stream earlier, Stream later) override {
    if (native(earlier) == native(later)) return;
    const InContext scope(context_);
    if (later == kAllStreams) return wait_for(earlier);
    require_not_capturing(later);
    if (earlier == kAllStreams) return all_streams_.order_before(later);
    require_not_capturing(earlier);
    const Event event(context_);
    event.record(earlier);
    TENSORD_CUDA(cuStreamWaitEvent, native(later), event.get(), 0);
  }

  std::unique_ptr<Fence> fence(Stream stream) noexcept override {
    return stream == kAllStreams ? all_streams_.fence() : stream_fence(context_, stream);
  }

  void zero(std::byte* to, std::uint64_t size, Stream stream) override {
    const InContext scope(context_);
    TENSORD_CUDA(cuMemsetD8Async, address_of(to), 0, size, native(stream));
  }

  void copy(std::byte* to, const std::byte* from, std::uint64_t size, Stream stream) override {
    const InContext scope(context_);
    TENSORD_CUDA(cuMemcpyDtoDAsync_v2, address_of(to), address_of(from), size, native(stream));
  }

  void upload(Rows to, const std::byte* from, Host host, Stream stream) override {
    const InContext scope(context_);
    staging_.upload(to, from, host, stream);
  }

  void download(std::byte* to, Host host, Rows from, Stream stream) override {
    const InContext scope(context_);
    staging_.download(to, host, from, stream);
  }

  void upload(std::byte* to, std::uint64_t size, const std::function<void(std::byte*)>& fill, Stream stream) override {
    const InContext scope(context_);
    staging_.upload(to, size, fill, stream);
  }

 private:
  void wait_for(Stream stream) {
    if (const std::unique_ptr<Fence> work = fence(stream)) work->wait();
  }

  const DeviceInfo& info_;
  CUcontext context_;
  Staging staging_;
  ContextFences all_streams_;
  // A prime, because the handles are aligned pointers.
  std::array<std::atomic<Stream>, 61> own_streams_{};
};

}  // namespace

Device& open_gpu(const DeviceInfo& info) {
  struct Slot {
    std::mutex opening;
    std::atomic<Device*> gpu = nullptr;
  };
  const std::size_t count = visible_gpus().size();
  static auto* const slots = new std::vector<Slot>(count);
  Slot& slot = slots->at(info.ordinal);
  if (Device* gpu = slot.gpu.load(std::memory_order_acquire)) return *gpu;
  const std::lock_guard lock(slot.opening);
  if (slot.gpu == nullptr) slot.gpu = new DriverGpu(info);
  return *slot.gpu;
}

const DeviceInfo* gpu_of_stream(Stream stream) {
  CUcontext context = nullptr;
  if (is_default(stream)) {
    TENSORD_CUDA(cuCtxGetCurrent, &context);
    if (context == nullptr) return nullptr;
  } else {
    TENSORD_CUDA(cuStreamGetCtx, native(stream), &context);
  }
  const InContext scope(context);
  CUdevice device = 0;
  TENSORD_CUDA(cuCtxGetDevice, &device);
  for (const DeviceInfo& gpu : visible_gpus()) {
    if (device_at(gpu.ordinal) == device) return &gpu;
  }
  return nullptr;
}

}  // namespace tensord::memory::cuda
