#pragma once

#include <mutex>

#include "buffers/storage.hpp"
#include "memory/cuda/gpu.hpp"

// Which CUDA streams may have work on a buffer, so that publishing and releasing it can wait for just those.
namespace tensord::detail {

using memory::cuda::Gpu;
using memory::cuda::Stream;

struct GpuStream {
  Gpu* gpu = nullptr;
  Stream stream = nullptr;
  bool operator==(const GpuStream&) const = default;
};

// A GPU buffer's own stream comes first. One that has no list has only the default stream.
struct StreamList {
  std::mutex mutex;
  std::vector<GpuStream> streams;
};

// Throws in the child of a fork. It comes before any lock that the parent may have held.
void require_usable_driver();

// Either may be null.
std::unique_ptr<memory::Fence> both(std::unique_ptr<memory::Fence> one, std::unique_ptr<memory::Fence> other);

// For a GPU buffer that was just allocated.
void set_own_stream(Storage& storage, Stream stream);
Stream own_stream(const Storage& storage);

// Makes the stream wait for the work that is on the buffer's others, and counts it among them from now on.
void use_on(Storage& storage, Stream stream);

// Waits until the buffer's streams have run what is on them now. Throws if CUDA has failed.
void wait_for_streams(const Storage& storage);

// Brackets work that the library queues on a GPU buffer: it runs after what the buffer's streams have now, and before
// what they get later. The buffer does not remember the stream, so that may be destroyed afterwards.
class StreamAccess {
 public:
  StreamAccess(const Storage& storage, Stream stream);
  StreamAccess(const StreamAccess&) = delete;
  StreamAccess& operator=(const StreamAccess&) = delete;
  ~StreamAccess();

 private:
  Gpu& gpu_;
  Stream stream_;
  std::vector<GpuStream> others_;
};

}  // namespace tensord::detail
