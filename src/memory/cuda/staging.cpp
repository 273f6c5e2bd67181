#include "memory/cuda/staging.hpp"

#include <algorithm>
#include <array>
#include <cstring>
#include <span>

namespace tensord::memory::cuda {
namespace {

std::uint64_t bytes_in(Rows rows) { return rows.width * rows.count; }

// Calls visit(piece, offset on the host) for pieces that fit a buffer.
template <class Visit>
void for_each_piece(Rows rows, Visit visit) {
  if (bytes_in(rows) == 0) return;
  const std::uint64_t at_once = std::max<std::uint64_t>(Device::kStagingBytes / rows.width, 1);
  for (std::uint64_t row = 0; row < rows.count; row += at_once) {
    for (std::uint64_t column = 0; column < rows.width; column += Device::kStagingBytes) {
      visit(Rows{rows.first + row * rows.pitch + column, std::min(rows.width - column, Device::kStagingBytes),
                 std::min(rows.count - row, at_once), rows.pitch},
            row * rows.width + column);
    }
  }
}

void queue_upload(Rows to, const std::byte* pinned, Stream stream) {
  if (to.count == 1) return TENSORD_CUDA(cuMemcpyHtoDAsync_v2, address_of(to.first), pinned, to.width, native(stream));
  const CUDA_MEMCPY2D copy{.srcMemoryType = CU_MEMORYTYPE_HOST,
                           .srcHost = pinned,
                           .srcPitch = to.width,
                           .dstMemoryType = CU_MEMORYTYPE_DEVICE,
                           .dstDevice = address_of(to.first),
                           .dstPitch = to.pitch,
                           .WidthInBytes = to.width,
                           .Height = to.count};
  TENSORD_CUDA(cuMemcpy2DAsync_v2, &copy, native(stream));
}

void queue_download(std::byte* pinned, Rows from, Stream stream) {
  if (from.count == 1)
    return TENSORD_CUDA(cuMemcpyDtoHAsync_v2, pinned, address_of(from.first), from.width, native(stream));
  const CUDA_MEMCPY2D copy{.srcMemoryType = CU_MEMORYTYPE_DEVICE,
                           .srcDevice = address_of(from.first),
                           .srcPitch = from.pitch,
                           .dstMemoryType = CU_MEMORYTYPE_HOST,
                           .dstHost = pinned,
                           .dstPitch = from.width,
                           .WidthInBytes = from.width,
                           .Height = from.count};
  TENSORD_CUDA(cuMemcpy2DAsync_v2, &copy, native(stream));
}

void wait_for(CUcontext context, Stream stream) {
  const Event end(context);
  end.record(stream);
  end.wait();
}

}  // namespace

struct Staging::Buffer {
  explicit Buffer(CUcontext context) : last_copy(context) {}

  Event last_copy;
  void* data = nullptr;
};

struct Staging::Pair {
  explicit Pair(CUcontext context) : buffers{Buffer(context), Buffer(context)} {}

  std::array<Buffer, 2> buffers;
  std::size_t turn = 0;
};

// One thread's use of a pair. The last copy may still be under way when the next thread takes it.
class Staging::Lease {
 public:
  explicit Lease(Staging& staging) : staging_(staging) {
    const std::lock_guard lock(staging_.mutex_);
    if (staging_.idle_.empty()) staging_.idle_.push_back(std::make_unique<Pair>(staging_.context_));
    pair_ = std::move(staging_.idle_.back());
    staging_.idle_.pop_back();
  }
  Lease(const Lease&) = delete;
  Lease& operator=(const Lease&) = delete;
  ~Lease() {
    const std::lock_guard lock(staging_.mutex_);
    staging_.idle_.push_back(std::move(pair_));
  }

  // Takes the other buffer once the GPU has finished with it. `queue` gets its bytes and queues a copy on the stream.
  template <class Queue>
  const Buffer& next(Stream stream, Queue queue) {
    Buffer& buffer = pair_->buffers[pair_->turn ^= 1];
    if (buffer.data == nullptr) TENSORD_CUDA(cuMemHostAlloc, &buffer.data, Device::kStagingBytes, 0);
    buffer.last_copy.wait();
    queue(static_cast<std::byte*>(buffer.data));
    buffer.last_copy.record(stream);
    return buffer;
  }

 private:
  Staging& staging_;
  std::unique_ptr<Pair> pair_;
};

Staging::Staging(CUcontext context) : context_(context) {}
Staging::~Staging() = default;

void Staging::upload(std::byte* to, std::uint64_t size, const std::function<void(std::byte*)>& fill, Stream stream) {
  Lease(*this).next(stream, [&](std::byte* pinned) {
    fill(pinned);
    queue_upload({to, size}, pinned, stream);
  });
}

void Staging::upload(Rows to, const std::byte* from, Host host, Stream stream) {
  if (host == Host::page_locked) {
    queue_upload(to, from, stream);
    return wait_for(context_, stream);
  }
  Lease lease(*this);
  for_each_piece(to, [&](Rows piece, std::uint64_t offset) {
    lease.next(stream, [&](std::byte* pinned) {
      std::memcpy(pinned, from + offset, bytes_in(piece));
      queue_upload(piece, pinned, stream);
    });
  });
}

void Staging::download(std::byte* to, Host host, Rows from, Stream stream) {
  if (host == Host::page_locked) {
    queue_download(to, from, stream);
    return wait_for(context_, stream);
  }
  Lease lease(*this);
  const Buffer* arriving = nullptr;
  std::span<std::byte> its_place;
  const auto collect = [&] {
    if (arriving == nullptr) return;
    arriving->last_copy.wait();
    std::memcpy(its_place.data(), arriving->data, its_place.size());
  };
  for_each_piece(from, [&](Rows piece, std::uint64_t offset) {
    const Buffer& buffer = lease.next(stream, [&](std::byte* pinned) { queue_download(pinned, piece, stream); });
    collect();
    arriving = &buffer;
    its_place = {to + offset, bytes_in(piece)};
  });
  collect();
}

}  // namespace tensord::memory::cuda
