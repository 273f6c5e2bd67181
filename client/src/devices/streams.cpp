#include "devices/streams.hpp"

#include <algorithm>

#include "tensors/tensor_access.hpp"

namespace tensord::detail {
namespace {

class BothFences final : public memory::Fence {
 public:
  BothFences(std::unique_ptr<Fence> one, std::unique_ptr<Fence> other)
      : one_(std::move(one)), other_(std::move(other)) {}

  // Each is asked, because a fence may be waiting for its chance to mark its place in a stream.
  bool complete() override {
    const bool first = one_->complete();
    return other_->complete() && first;
  }
  void wait() override {
    one_->wait();
    other_->wait();
  }
  [[nodiscard]] bool failed() const override { return one_->failed() || other_->failed(); }

 private:
  std::unique_ptr<Fence> one_;
  std::unique_ptr<Fence> other_;
};

std::vector<GpuStream> streams_of(const Storage& storage) {
  if (StreamList* list = storage.stream_list()) {
    const std::lock_guard lock(list->mutex);
    return list->streams;
  }
  return storage.gpu() != nullptr ? std::vector{GpuStream{storage.gpu()}} : std::vector<GpuStream>();
}

}  // namespace

void require_usable_driver() { memory::cuda::visible_gpus(); }

StreamList& Storage::ensure_stream_list() {
  StreamList* list = streams_.load(std::memory_order_acquire);
  if (list != nullptr) return *list;
  auto made = std::make_unique<StreamList>();
  if (gpu_ != nullptr) made->streams.push_back({gpu_});
  return streams_.compare_exchange_strong(list, made.get()) ? *made.release() : *list;
}

void Storage::delete_stream_list() noexcept { delete streams_.exchange(nullptr); }

std::unique_ptr<memory::Fence> Storage::stream_fence() const noexcept {
  // The parent's work is covered by the parent's hold.
  if (memory::cuda::inherited()) return nullptr;
  std::unique_ptr<memory::Fence> all;
  for (const auto& [gpu, stream] : streams_of(*this)) all = both(std::move(all), gpu->fence(stream));
  return all;
}

std::unique_ptr<memory::Fence> both(std::unique_ptr<memory::Fence> one, std::unique_ptr<memory::Fence> other) {
  if (!one || !other) return one ? std::move(one) : std::move(other);
  return std::make_unique<BothFences>(std::move(one), std::move(other));
}

void set_own_stream(Storage& storage, Stream stream) {
  if (stream == nullptr) return;
  storage.gpu()->require_own(stream);
  storage.ensure_stream_list().streams.front().stream = stream;
}

Stream own_stream(const Storage& storage) {
  require_usable_driver();
  return streams_of(storage).front().stream;
}

void use_on(Storage& storage, Stream stream) {
  require_usable_driver();
  Gpu* gpu = storage.gpu();
  if (gpu == nullptr) {
    const memory::cuda::GpuInfo* info = memory::cuda::gpu_of_stream(stream);
    gpu = &open_gpu(info != nullptr ? *info : memory::cuda::find_gpu(0));
  }
  gpu->require_own(stream);
  // A frozen buffer was complete when it was published.
  if (!(storage.in_pool() && storage.frozen())) {
    for (const GpuStream& other : streams_of(storage)) {
      if (other.gpu == gpu) gpu->order(other.stream, stream);
    }
  }
  StreamList& list = storage.ensure_stream_list();
  const std::lock_guard lock(list.mutex);
  if (std::ranges::count(list.streams, GpuStream{gpu, stream}) == 0) list.streams.push_back({gpu, stream});
}

void wait_for_streams(const Storage& storage) {
  if (storage.gpu() != nullptr) require_usable_driver();
  if (const auto fence = storage.stream_fence()) fence->wait();
}

StreamAccess::StreamAccess(const Storage& storage, Stream stream) : gpu_(*storage.gpu()), stream_(stream) {
  gpu_.require_running(stream);
  others_ = streams_of(storage);
  for (const GpuStream& other : others_) gpu_.order(other.stream, stream);
}

StreamAccess::~StreamAccess() {
  try {
    for (const GpuStream& other : others_) gpu_.order(stream_, other.stream);
  } catch (const Error&) {
    // A capture has begun on one of them meanwhile, or CUDA has failed and the buffer's own fence will say so.
    try {
      if (const auto fence = gpu_.fence(stream_)) fence->wait();
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch)
    }
  }
}

}  // namespace tensord::detail

void tensord::Tensor::use_on(void* stream) const { detail::use_on(*detail::state_of(*this).storage, stream); }
