#include "memory/dma/dma_mapper.hpp"

#include <poll.h>

#include <atomic>
#include <cerrno>

#include "base/fail.hpp"
#include "base/kept_fd.hpp"
#include "base/mapped_file.hpp"
#include "memory/dma/dma_buf.hpp"

namespace tensord::memory {
namespace {

// The buffer's mapping, and with it the descriptor, outlives it.
class DmaFence final : public Fence {
 public:
  explicit DmaFence(const KeptFd& buffer) : buffer_(buffer) {}
  [[nodiscard]] bool complete() override { return await_fences(buffer_.get(), true, 0); }
  // Releasing waits too and cannot throw, so no interrupt ends this. The kernel bounds the life of a fence.
  void wait() override {
    pollfd buffer{.fd = buffer_.get(), .events = POLLOUT};
    while (buffer.fd >= 0 && ::ppoll(&buffer, 1, nullptr, nullptr) < 0 && errno == EINTR) {
    }
  }

 private:
  const KeptFd& buffer_;
};

class DmaMapping final : public Mapping {
 public:
  DmaMapping(Fd buffer, std::uint64_t size, bool writable)
      : buffer_(std::move(buffer)),
        file_(buffer_.get(), 0, size, writable ? MappedFile::Access::write : MappedFile::Access::read) {}

  [[nodiscard]] std::byte* data() const override { return file_.data(); }
  [[nodiscard]] bool shared_with_device() const override { return true; }
  [[nodiscard]] bool await_device(bool write, Nanos timeout) override {
    return await_fences(descriptor(), write, timeout);
  }
  void begin_access(bool write) override { begin_cpu_access(descriptor(), write); }
  void end_access(bool write) noexcept override { end_cpu_access(buffer_.get(), write); }

  // Each process answers for the work that it has queued, so one that gave no device the buffer makes no system call.
  [[nodiscard]] std::unique_ptr<Fence> fence() noexcept override {
    if (!given_to_device_.load(std::memory_order_relaxed) || await_fences(buffer_.get(), true, 0)) return nullptr;
    return std::make_unique<DmaFence>(buffer_);
  }

  [[nodiscard]] int descriptor() const {
    const int descriptor = buffer_.get();
    if (descriptor >= 0) return descriptor;
    fail(Code::closed,
         "the program has closed the DMA-BUF's descriptor, without which the CPU cannot take turns with a "
         "device; get the tensor again");
  }
  void note_device_use() { given_to_device_.store(true, std::memory_order_relaxed); }

 private:
  KeptFd buffer_;
  MappedFile file_;
  std::atomic<bool> given_to_device_ = false;
};

class DmaMapper final : public Mapper {
 public:
  [[nodiscard]] std::unique_ptr<Mapping> map(Fd segment, const SegmentFacts& facts) const override {
    return std::make_unique<DmaMapping>(std::move(segment), facts.size, facts.writable);
  }
  [[nodiscard]] bool keeps_descriptors() const override { return true; }
  [[nodiscard]] std::string_view requirement() const override {
    return "a device in /dev/dma_heap or /dev/udmabuf that it may open";
  }
};

}  // namespace

const Mapper& dma_mapper() {
  static constexpr DmaMapper kMapper;
  return kMapper;
}

void note_device_use(Mapping& mapping) { static_cast<DmaMapping&>(mapping).note_device_use(); }

Fd export_dma_buf(Mapping& mapping) {
  note_device_use(mapping);
  return reopen(static_cast<DmaMapping&>(mapping).descriptor(), true);
}

}  // namespace tensord::memory
