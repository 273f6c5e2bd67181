#pragma once

#include <mutex>

#include "buffers/storage.hpp"
#include "memory/device.hpp"

// Which streams of devices may have work on a buffer, so that publishing and releasing it can wait for just those.
namespace tensord::detail {

using memory::Device;
using memory::Stream;

struct DeviceStream {
  Device* device = nullptr;
  Stream stream = nullptr;
  bool operator==(const DeviceStream&) const = default;
};

// A device buffer's own stream comes first. One that has no list has only the default stream.
struct StreamList {
  StreamList() = default;
  StreamList(const StreamList&) = delete;
  StreamList& operator=(const StreamList&) = delete;
  ~StreamList();

  std::mutex mutex;
  std::vector<DeviceStream> streams;
  // Handles that may have been destroyed since, and so are only compared. kAllStreams stands for them in `streams`.
  std::vector<Stream> visitors;
  // Another library has had the memory, and may have used it on streams of which it said nothing.
  bool exported = false;
};

// False if no buffer has this stream among its own.
[[nodiscard]] bool may_be_remembered(Stream stream);

// Throws in the child of a fork. It comes before any lock that the parent may have held.
void require_usable_driver(const Storage& storage);

// The device that a stream belongs to, for work on host memory. For a default stream it is the current or the first.
Device& device_for_host_memory(Stream stream);

// Either may be null.
std::unique_ptr<memory::Fence> both(std::unique_ptr<memory::Fence> one, std::unique_ptr<memory::Fence> other);

// For a device buffer that was just allocated.
void set_own_stream(Storage& storage, Stream stream);
Stream own_stream(const Storage& storage);

// Makes the stream wait for the work that is on the buffer's others, and counts it among them from now on.
void use_on(Storage& storage, Stream stream);

// The same for a device buffer and a stream that may be destroyed at any time afterwards.
void visit_on(Storage& storage, Stream stream);
// From now on a device buffer is released only when all of the device's streams have run what they then have.
void mark_exported(Storage& storage);

// What the release of a buffer must wait for, or null. It takes the buffer's list of streams.
std::unique_ptr<memory::Fence> last_fence(Storage& storage) noexcept;

// Waits until the buffer's streams have run what is on them now. Throws if the driver has failed.
void wait_for_streams(const Storage& storage);

// Brackets work that the library queues on a device buffer: it runs after what the buffer's streams have now, and
// before what they get later. The buffer does not remember the stream, so that may be destroyed afterwards.
class StreamAccess {
 public:
  StreamAccess(const Storage& storage, Stream stream);
  StreamAccess(const StreamAccess&) = delete;
  StreamAccess& operator=(const StreamAccess&) = delete;
  ~StreamAccess();

 private:
  Device& device_;
  Stream stream_;
  std::vector<DeviceStream> others_;
};

}  // namespace tensord::detail
