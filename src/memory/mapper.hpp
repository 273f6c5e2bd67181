#pragma once

#include <tensord/memory.hpp>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string_view>

#include "base/fd.hpp"
#include "base/time.hpp"

// The client's side of a kind of memory.
namespace tensord::memory {

class Device;

// The end of the work that a device had queued on a buffer at some moment.
class Fence {
 public:
  virtual ~Fence() = default;
  [[nodiscard]] virtual bool complete() = 0;
  // Throws if it cannot be waited for.
  virtual void wait() = 0;
  // Whether it will never complete, because the device has failed. Its work may still be running.
  [[nodiscard]] virtual bool failed() const { return false; }
};

// A segment in this process's address space.
class Mapping {
 public:
  virtual ~Mapping() = default;

  [[nodiscard]] virtual std::byte* data() const = 0;
  // Null if the CPU can address it.
  [[nodiscard]] virtual Device* device() const { return nullptr; }
  // Whether another device of its kind can address it too.
  [[nodiscard]] virtual bool is_open_to(const Device& /*peer*/) const { return false; }

  // Whether a device reads or writes it behind the CPU's back. If not, the calls below do nothing and are skipped.
  [[nodiscard]] virtual bool shared_with_device() const { return false; }
  // Waits for the work that begin_access() would wait for. False on timeout.
  [[nodiscard]] virtual bool await_device(bool /*write*/, Nanos /*timeout*/) { return true; }
  // They bracket access by the CPU, and keep its caches and the device's in step.
  virtual void begin_access(bool /*write*/) {}
  virtual void end_access(bool /*write*/) noexcept {}
  // A buffer is published, and released, only once this is complete. Null if nothing is queued on it.
  [[nodiscard]] virtual std::unique_ptr<Fence> fence() noexcept { return nullptr; }
};

struct SegmentFacts {
  std::uint64_t size = 0;
  bool writable = false;
  std::string_view device;   // The UUID that its pool names, if any.
  std::uint64_t offset = 0;  // Only a sparse segment is ever mapped in part. `size` is then that of the part.
};

// All that the client knows of a kind of memory. Each kind has one, which is a constant; mappers.hpp lists them.
class Mapper {
 public:
  [[nodiscard]] virtual std::unique_ptr<Mapping> map(Fd segment, const SegmentFacts& facts) const = 0;
  // Whether each mapping keeps its segment's descriptor open.
  [[nodiscard]] virtual bool keeps_descriptors() const { return false; }
  // What a daemon needs to have such a pool, for the error when it has none. Empty if there is nothing to say.
  [[nodiscard]] virtual std::string_view requirement() const { return {}; }

 protected:
  ~Mapper() = default;
};

}  // namespace tensord::memory
