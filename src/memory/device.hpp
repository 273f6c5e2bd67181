#pragma once

#include <functional>
#include <string>
#include <vector>

#include "memory/mapper.hpp"

// The client's side of a kind of memory that the CPU cannot address, such as a GPU's. The library reaches its bytes
// only by queueing copies on the device's streams.
namespace tensord::memory {

class DeviceMapper;

struct DeviceInfo {
  int ordinal = 0;  // Only in this process. Others may number the devices differently.
  std::string uuid;
  std::uint64_t bytes = 0;
};

// The driver's handle for a queue of work. Null is the device's default stream.
using Stream = void*;
// Stands for all streams of a device, as the stream of a fence and as either of an order.
inline void* const kAllStreams = reinterpret_cast<Stream>(~std::uintptr_t{0});

// `count` runs of `width` bytes on a device, each `pitch` after the one before. On the host they lie back to back.
struct Rows {
  std::byte* first = nullptr;
  std::uint64_t width = 0;
  std::uint64_t count = 1;
  std::uint64_t pitch = 0;
};

// What the host's side of a copy is. Pageable memory goes through two pinned buffers in turn.
enum class Host { pageable, page_locked };

// While it exists, a range of host memory is page-locked for all devices of a kind.
class PageLock {
 public:
  virtual ~PageLock() = default;
};

// One device as a client uses it. Any thread may call it, and finds its own context unchanged afterwards.
class Device {
 public:
  static constexpr std::uint64_t kStagingBytes = std::uint64_t{9} << 19;
  static constexpr std::uint64_t kLongestPitch = INT32_MAX;

  virtual ~Device() = default;

  [[nodiscard]] virtual const DeviceMapper& kind() const = 0;
  [[nodiscard]] virtual const DeviceInfo& info() const = 0;
  virtual std::unique_ptr<Mapping> map(Fd segment, std::uint64_t size, bool writable) = 0;
  // Null if the driver refuses.
  virtual std::unique_ptr<PageLock> page_lock(std::byte* mapping, std::uint64_t size, bool writable) = 0;

  // Throws `invalid_argument` for a stream of another device or context.
  virtual void require_own(Stream stream) = 0;
  // Throws while a graph is being captured on the stream: what is queued there is recorded, not run.
  virtual void require_running(Stream stream) = 0;
  [[nodiscard]] virtual bool is_capturing(Stream stream) = 0;
  // What is queued on `later` from now on waits for what is on `earlier` now.
  virtual void order(Stream earlier, Stream later) = 0;
  // The end of what is on the stream now, or null if that is nothing.
  [[nodiscard]] virtual std::unique_ptr<Fence> fence(Stream stream) noexcept = 0;

  // These queue their work on the stream. They return once they are done with the host's memory.
  virtual void zero(std::byte* to, std::uint64_t size, Stream stream) = 0;
  virtual void copy(std::byte* to, const std::byte* from, std::uint64_t size, Stream stream) = 0;
  virtual void upload(Rows to, const std::byte* from, Host host, Stream stream) = 0;
  virtual void download(std::byte* to, Host host, Rows from, Stream stream) = 0;
  // `fill` writes up to kStagingBytes straight into a pinned buffer.
  virtual void upload(std::byte* to, std::uint64_t size, const std::function<void(std::byte*)>& fill,
                      Stream stream) = 0;
};

// Finds and opens the devices of one kind. Its calls start the driver, and throw `unsupported`, with the reason, where
// there is no driver or device and in the child of a process that had started it. Any thread may call it.
class DeviceMapper : public Mapper {
 public:
  // A device is named after it, as in "cuda:0".
  [[nodiscard]] virtual Memory memory() const = 0;
  // The DLDeviceType of its tensors, and whether it can use others' memory of a type.
  [[nodiscard]] virtual std::int32_t dlpack_type() const = 0;
  [[nodiscard]] virtual bool takes_dlpack_type(std::int32_t type) const = 0;

  [[nodiscard]] virtual const std::vector<DeviceInfo>& visible() const = 0;
  [[nodiscard]] virtual const DeviceInfo& find(int ordinal) const = 0;
  [[nodiscard]] virtual const DeviceInfo& find(std::string_view uuid) const = 0;
  // For a default stream it is the calling thread's current device, or null if there is none.
  [[nodiscard]] virtual const DeviceInfo* device_of(Stream stream) const = 0;
  // The device lasts as long as the process.
  [[nodiscard]] virtual Device& open(const DeviceInfo& info) const = 0;
  // Whether this process was forked from one that had started the driver. It must then leave the devices alone.
  [[nodiscard]] virtual bool inherited() const noexcept = 0;

  [[nodiscard]] std::unique_ptr<Mapping> map(Fd segment, const SegmentFacts& facts) const final {
    return open(find(facts.device)).map(std::move(segment), facts.size, facts.writable);
  }

 protected:
  ~DeviceMapper() = default;
};

}  // namespace tensord::memory
