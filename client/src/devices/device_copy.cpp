// The library has no kernels, so the device only moves rows of bytes. The CPU does any reordering.

#include "devices/device_copy.hpp"

#include <algorithm>
#include <numeric>

#include "buffers/local_storage.hpp"
#include "buffers/pool_storage.hpp"
#include "devices/page_locks.hpp"

namespace tensord::detail {
namespace {

using memory::Host;
using memory::Rows;

// A device tensor's bytes as rows in address order, and the layout that its elements have when those lie back to back.
class Transfer {
 public:
  explicit Transfer(const TensorState& tensor) : rows_{tensor.storage->data() + tensor.layout.extent().begin} {
    const Layout& layout = tensor.layout;
    if (layout.contiguous()) {
      rows_.width = bytes_ = layout.nbytes();
      on_host_ = Layout(layout.dtype(), layout.shape());
      return;
    }
    std::vector<std::size_t> axes(layout.rank());
    std::iota(axes.begin(), axes.end(), 0);
    std::ranges::sort(axes, {}, [&](std::size_t axis) { return std::abs(layout.strides()[axis]); });
    std::vector<std::int64_t> strides(layout.rank());
    rows_.width = bytes_ = layout.item_size();
    for (const std::size_t axis : axes) {
      const std::int64_t stride = layout.strides()[axis];
      if (stride == 0 || layout.shape()[axis] == 1) continue;
      strides[axis] = static_cast<std::int64_t>(bytes_) * (stride < 0 ? -1 : 1);
      add_axis(layout.shape()[axis], std::abs(stride));
    }
    on_host_ = Layout::from_lowest_byte(layout.dtype(), layout.shape(), strides);
  }

  [[nodiscard]] std::uint64_t bytes() const { return bytes_; }
  [[nodiscard]] const Layout& on_host() const { return on_host_; }
  [[nodiscard]] bool is_one_run() const { return rows_.width == bytes_; }

  // Whether the elements of this layout already lie as on_host() has them.
  [[nodiscard]] bool matches(const Layout& layout) const {
    if (layout.contiguous() && on_host_.contiguous()) return true;
    return layout.strides() == on_host_.strides();
  }

  // Calls visit(rows, offset on the host).
  template <class Visit>
  void for_each(Visit visit) const {
    const std::uint64_t step = rows_.width * rows_.count;
    for (std::uint64_t number = 0; number < bytes_ / step; ++number) {
      Rows rows = rows_;
      std::uint64_t rest = number;
      for (const auto& [extent, stride] : outer_) {
        rows.first += rest % extent * stride;
        rest /= extent;
      }
      visit(rows, number * step);
    }
  }

 private:
  void add_axis(std::uint64_t extent, std::uint64_t stride) {
    if (is_one_run() && stride == rows_.width) {
      rows_.width *= extent;
    } else if (is_one_run() && stride > rows_.width && stride <= Device::kLongestPitch) {
      rows_.count = extent;
      rows_.pitch = stride;
    } else if (outer_.empty() && rows_.count > 1 && stride == rows_.count * rows_.pitch) {
      rows_.count *= extent;
    } else {
      outer_.emplace_back(extent, stride);
    }
    bytes_ *= extent;
  }

  Rows rows_;
  std::vector<std::pair<std::uint64_t, std::uint64_t>> outer_;  // Extents and strides, innermost first.
  std::uint64_t bytes_ = 0;
  Layout on_host_;
};

std::byte* lowest_byte(const TensorState& tensor) { return tensor.storage->data() + tensor.layout.extent().begin; }

TensorState scratch_for(const Transfer& transfer) {
  return {LocalStorage::on_heap(transfer.bytes(), false), transfer.on_host()};
}

Host kind_of(const TensorState& on_host) {
  return is_page_locked(*on_host.storage) ? Host::page_locked : Host::pageable;
}

void upload(const TensorState& to, const TensorState& from, Stream stream) {
  const Transfer transfer(to);
  TensorState source = from;
  if (!transfer.matches(from.layout)) copy_elements(source = scratch_for(transfer), from);
  const CpuAccess reading(*source.storage, false);
  const StreamAccess writing(*to.storage, stream);
  transfer.for_each([&, host = kind_of(source)](Rows rows, std::uint64_t offset) {
    to.storage->device()->upload(rows, lowest_byte(source) + offset, host, stream);
  });
}

void download(const TensorState& to, const TensorState& from, Stream stream) {
  const Transfer transfer(from);
  const bool direct = transfer.matches(to.layout);
  const TensorState target = direct ? to : scratch_for(transfer);
  {
    const CpuAccess writing(*target.storage, true);
    const StreamAccess reading(*from.storage, stream);
    transfer.for_each([&, host = kind_of(target)](Rows rows, std::uint64_t offset) {
      from.storage->device()->download(lowest_byte(target) + offset, host, rows, stream);
    });
  }
  if (!direct) copy_elements(to, target);
}

// Two holds on one buffer may have it at different addresses.
bool may_overlap(const TensorState& to, const TensorState& from) {
  if (same_buffer(*to.storage, *from.storage)) return to.layout.extent().overlaps(from.layout.extent());
  return lowest_byte(to) < lowest_byte(from) + from.layout.extent().size() &&
         lowest_byte(from) < lowest_byte(to) + to.layout.extent().size();
}

bool is_open_to(Storage& storage, const Storage& other) {
  const PoolStorage* pooled = as_pool_storage(storage);
  return pooled != nullptr && pooled->segment().mapping->is_open_to(*other.device());
}

// One of the two devices does it, and the caller waits, since their streams are not ordered with each other.
bool copy_between_peers(const TensorState& to, const TensorState& from, std::uint64_t bytes, Stream stream) {
  const bool pulls = is_open_to(*from.storage, *to.storage);
  if (!pulls && !is_open_to(*to.storage, *from.storage)) return false;
  wait_for_streams(*from.storage);
  wait_for_streams(*to.storage);
  if (const auto earlier = to.storage->device()->fence(stream)) earlier->wait();
  Device& device = *(pulls ? to : from).storage->device();
  if (!pulls) stream = own_stream(*from.storage);
  device.require_running(stream);
  device.copy(lowest_byte(to), lowest_byte(from), bytes, stream);
  if (const auto copied = device.fence(stream)) copied->wait();
  return true;
}

bool copy_without_host(const TensorState& to, const TensorState& from, Stream stream) {
  const Transfer transfer(to);
  if (!transfer.is_one_run() || !transfer.matches(from.layout) || may_overlap(to, from)) return false;
  if (to.storage->device() != from.storage->device()) return copy_between_peers(to, from, transfer.bytes(), stream);
  const StreamAccess writing(*to.storage, stream);
  const StreamAccess reading(*from.storage, stream);
  to.storage->device()->copy(lowest_byte(to), lowest_byte(from), transfer.bytes(), stream);
  return true;
}

}  // namespace

void copy_with_device(const TensorState& to, const TensorState& from, Stream stream) {
  const Storage& leading = to.storage->device() != nullptr ? *to.storage : *from.storage;
  if (stream == nullptr) stream = own_stream(leading);
  leading.device()->require_own(stream);
  if (to.layout.elements() == 0) return;

  if (to.storage->device() == nullptr) return download(to, from, stream);
  if (from.storage->device() == nullptr) {
    upload(to, from, stream);
  } else if (!copy_without_host(to, from, stream)) {
    upload(to, downloaded(from), stream);
  }
  // The owner of external memory knows nothing of this stream, and may reuse the memory as soon as this returns.
  const bool external = !to.storage->in_pool() || (from.storage->device() != nullptr && !from.storage->in_pool());
  if (const auto fence = external ? leading.device()->fence(stream) : nullptr) fence->wait();
}

void zero_on_device(const Storage& storage) {
  if (storage.length() == 0) return;
  storage.device()->require_running(own_stream(storage));
  storage.device()->zero(storage.data(), storage.length(), own_stream(storage));
}

TensorState downloaded(const TensorState& tensor) {
  TensorState copy{.layout = Layout(tensor.layout.dtype(), tensor.layout.shape())};
  copy.storage = LocalStorage::on_heap(copy.layout.nbytes(), false);
  copy_elements(copy, tensor);
  return copy;
}

}  // namespace tensord::detail
