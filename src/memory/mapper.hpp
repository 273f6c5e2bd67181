#pragma once

#include <tensord/memory.hpp>

#include <cstddef>
#include <cstdint>
#include <memory>

#include "base/fd.hpp"
#include "base/time.hpp"

// The client's side of a kind of memory.
namespace tensord::memory {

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

using Mapper = std::unique_ptr<Mapping> (*)(Fd segment, std::uint64_t size, bool writable);

// Throws `unsupported` for a kind that this build cannot map.
Mapper mapper_for(Memory memory);
// For tests, which stand a device in for a kind of memory. Call it before the first client connects.
void install_mapper(Memory memory, Mapper mapper);

}  // namespace tensord::memory
