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

// The named streams come first, and then all streams. Asking for those breaks a graph that is being captured, and the
// fence of a stream that captures is not complete.
class StreamsFence final : public memory::Fence {
 public:
  StreamsFence(std::unique_ptr<Fence> named, Device* all_of, std::unique_ptr<StreamList> list)
      : current_(std::move(named)), all_of_(all_of), list_(std::move(list)) {}

  bool complete() override {
    if (current_ && !current_->complete()) return false;
    return !move_on();
  }
  void wait() override {
    if (current_) current_->wait();
    if (move_on()) current_->wait();
  }
  [[nodiscard]] bool failed() const override { return current_ && current_->failed(); }

 private:
  // Returns whether there is more to wait for.
  bool move_on() {
    current_ = all_of_ != nullptr ? std::exchange(all_of_, nullptr)->fence(memory::kAllStreams) : nullptr;
    return current_ != nullptr;
  }

  std::unique_ptr<Fence> current_;
  Device* all_of_;
  // So that its streams still count as remembered.
  std::unique_ptr<StreamList> list_;
};

std::unique_ptr<memory::Fence> fence_of(const std::vector<DeviceStream>& streams, std::unique_ptr<StreamList> list) {
  std::unique_ptr<memory::Fence> named;
  Device* all_of = list && list->exported ? streams.front().device : nullptr;
  for (const auto& [device, stream] : streams) {
    if (stream == memory::kAllStreams) all_of = device;
    if (stream != memory::kAllStreams) named = both(std::move(named), device->fence(stream));
  }
  if (!named) return all_of != nullptr ? all_of->fence(memory::kAllStreams) : nullptr;
  return std::make_unique<StreamsFence>(std::move(named), all_of, std::move(list));
}

// How many lists have each stream, by a hash of its handle. It needs no lock, so a fork cannot leave it locked.
std::atomic<std::uint32_t>& count_of(Stream stream) {
  static std::array<std::atomic<std::uint32_t>, 1021> counts;
  return counts[reinterpret_cast<std::uintptr_t>(stream) % counts.size()];
}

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

bool is_known(StreamList& list, const DeviceStream& stream) {
  const std::lock_guard lock(list.mutex);
  return std::ranges::count(list.streams, stream) + std::ranges::count(list.visitors, stream.stream) != 0;
}

void remember(StreamList& list, const DeviceStream& stream) {
  const std::lock_guard lock(list.mutex);
  if (std::ranges::count(list.streams, stream) != 0) return;
  list.streams.push_back(stream);
  if (stream.stream != nullptr) ++count_of(stream.stream);
}

// Nothing can be ordered with a stream while a graph is being captured on it. A stream that the buffer knows has been
// ordered with that one before, and still waits for the rest. Another needs no order if the buffer's are idle.
void order_after_others(Storage& storage, const DeviceStream& later) {
  Device& device = *later.device;
  device.require_own(later.stream);
  // A frozen buffer was complete when it was published.
  if (storage.in_pool() && storage.frozen()) return;
  std::vector<DeviceStream> others = streams_of(storage);
  std::erase_if(others, [&](const DeviceStream& other) { return other.device != &device || other == later; });
  if (others.empty()) return;
  const auto captures = [&](const DeviceStream& any) { return device.is_capturing(any.stream); };
  const auto is_idle = [&](const DeviceStream& any) {
    return any.stream != memory::kAllStreams && !device.fence(any.stream);
  };
  if (captures(later) || std::ranges::any_of(others, captures)) {
    if (std::ranges::all_of(others, is_idle)) return;
    const bool known = is_known(storage.ensure_stream_list(), later);
    if (known && captures(later)) return;
    // An order after all streams would break the capture.
    if (known && std::ranges::count(others, memory::kAllStreams, &DeviceStream::stream) == 0)
      std::erase_if(others, captures);
    device.require_running(later.stream);
    for (const DeviceStream& other : others) {
      if (captures(other)) device.require_running(other.stream);
    }
  }
  for (const DeviceStream& other : others) device.order(other.stream, later.stream);
}

}  // namespace

StreamList::~StreamList() {
  for (const DeviceStream& remembered : streams) {
    if (remembered.stream != nullptr) --count_of(remembered.stream);
  }
}

bool may_be_remembered(Stream stream) { return count_of(stream) != 0; }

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

void Storage::delete_stream_list() noexcept { delete take_stream_list(); }

std::unique_ptr<memory::Fence> Storage::stream_fence() const noexcept {
  // The parent's work is covered by the parent's hold.
  if (kind_serving(*this).inherited()) return nullptr;
  return fence_of(streams_of(*this), nullptr);
}

std::unique_ptr<memory::Fence> last_fence(Storage& storage) noexcept {
  const bool inherited = kind_serving(storage).inherited();
  const std::vector<DeviceStream> streams = inherited ? std::vector<DeviceStream>() : streams_of(storage);
  std::unique_ptr<StreamList> list(storage.take_stream_list());
  return inherited ? nullptr : fence_of(streams, std::move(list));
}

std::unique_ptr<memory::Fence> both(std::unique_ptr<memory::Fence> one, std::unique_ptr<memory::Fence> other) {
  if (!one || !other) return one ? std::move(one) : std::move(other);
  return std::make_unique<BothFences>(std::move(one), std::move(other));
}

void set_own_stream(Storage& storage, Stream stream) {
  if (stream == nullptr) return;
  storage.device()->require_own(stream);
  storage.ensure_stream_list().streams.front().stream = stream;
  ++count_of(stream);
}

Stream own_stream(const Storage& storage) {
  require_usable_driver(storage);
  return streams_of(storage).front().stream;
}

void use_on(Storage& storage, Stream stream) {
  require_usable_driver(storage);
  Device* device = storage.device() != nullptr ? storage.device() : &device_for_host_memory(stream);
  order_after_others(storage, {device, stream});
  remember(storage.ensure_stream_list(), {device, stream});
}

void visit_on(Storage& storage, Stream stream) {
  require_usable_driver(storage);
  const DeviceStream visitor{storage.device(), stream};
  order_after_others(storage, visitor);
  StreamList& list = storage.ensure_stream_list();
  if (is_known(list, visitor)) return;
  remember(list, {visitor.device, memory::kAllStreams});
  const std::lock_guard lock(list.mutex);
  // A program may make a stream for each request.
  if (constexpr std::size_t kMostVisitors = 64; list.visitors.size() == kMostVisitors)
    list.visitors.erase(list.visitors.begin());
  list.visitors.push_back(stream);
}

void mark_exported(Storage& storage) {
  require_usable_driver(storage);
  StreamList& list = storage.ensure_stream_list();
  const std::lock_guard lock(list.mutex);
  list.exported = true;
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
