#include "devices/streams.hpp"

#include <algorithm>

#include "memory/mappers.hpp"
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

std::vector<DeviceStream> streams_of(const Storage& storage) {
  if (StreamList* list = storage.stream_list()) {
    const std::lock_guard lock(list->mutex);
    return list->streams;
  }
  return storage.device() != nullptr ? std::vector{DeviceStream{storage.device()}} : std::vector<DeviceStream>();
}

const memory::DeviceMapper& kind_serving(const Storage& storage) {
  return storage.device() != nullptr ? storage.device()->kind() : memory::host_device_kind();
}

}  // namespace

void require_usable_driver(const Storage& storage) { std::ignore = kind_serving(storage).visible(); }

Device& device_for_host_memory(Stream stream) {
  const memory::DeviceMapper& kind = memory::host_device_kind();
  const memory::DeviceInfo* info = kind.device_of(stream);
  return kind.open(info != nullptr ? *info : kind.find(0));
}

StreamList& Storage::ensure_stream_list() {
  StreamList* list = streams_.load(std::memory_order_acquire);
  if (list != nullptr) return *list;
  auto made = std::make_unique<StreamList>();
  if (device_ != nullptr) made->streams.push_back({device_});
  return streams_.compare_exchange_strong(list, made.get()) ? *made.release() : *list;
}

void Storage::delete_stream_list() noexcept { delete streams_.exchange(nullptr); }

std::unique_ptr<memory::Fence> Storage::stream_fence() const noexcept {
  // The parent's work is covered by the parent's hold.
  if (kind_serving(*this).inherited()) return nullptr;
  std::unique_ptr<memory::Fence> all;
  for (const auto& [device, stream] : streams_of(*this)) all = both(std::move(all), device->fence(stream));
  return all;
}

std::unique_ptr<memory::Fence> both(std::unique_ptr<memory::Fence> one, std::unique_ptr<memory::Fence> other) {
  if (!one || !other) return one ? std::move(one) : std::move(other);
  return std::make_unique<BothFences>(std::move(one), std::move(other));
}

void set_own_stream(Storage& storage, Stream stream) {
  if (stream == nullptr) return;
  storage.device()->require_own(stream);
  storage.ensure_stream_list().streams.front().stream = stream;
}

Stream own_stream(const Storage& storage) {
  require_usable_driver(storage);
  return streams_of(storage).front().stream;
}

void use_on(Storage& storage, Stream stream) {
  require_usable_driver(storage);
  Device* device = storage.device() != nullptr ? storage.device() : &device_for_host_memory(stream);
  device->require_own(stream);
  // A frozen buffer was complete when it was published.
  if (!(storage.in_pool() && storage.frozen())) {
    for (const DeviceStream& other : streams_of(storage)) {
      if (other.device == device) device->order(other.stream, stream);
    }
  }
  StreamList& list = storage.ensure_stream_list();
  const std::lock_guard lock(list.mutex);
  if (std::ranges::count(list.streams, DeviceStream{device, stream}) == 0) list.streams.push_back({device, stream});
}

void wait_for_streams(const Storage& storage) {
  if (storage.device() != nullptr) require_usable_driver(storage);
  if (const auto fence = storage.stream_fence()) fence->wait();
}

StreamAccess::StreamAccess(const Storage& storage, Stream stream) : device_(*storage.device()), stream_(stream) {
  device_.require_running(stream);
  others_ = streams_of(storage);
  for (const DeviceStream& other : others_) device_.order(other.stream, stream);
}

StreamAccess::~StreamAccess() {
  try {
    for (const DeviceStream& other : others_) device_.order(stream_, other.stream);
  } catch (const Error&) {
    // A capture has begun on one of them meanwhile, or the driver has failed and the buffer's own fence will say so.
    try {
      if (const auto fence = device_.fence(stream_)) fence->wait();
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch)
    }
  }
}

}  // namespace tensord::detail

void tensord::Tensor::use_on(void* stream) const { detail::use_on(*detail::state_of(*this).storage, stream); }
