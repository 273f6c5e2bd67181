#include "memory/dma/dma_buf.hpp"

#include <fcntl.h>
#include <linux/dma-buf.h>
#include <linux/magic.h>
#include <poll.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <sys/vfs.h>

#include <algorithm>
#include <array>

#include "base/fail.hpp"
#include "base/fd.hpp"
#include "base/interrupt.hpp"
#include "base/scheduler.hpp"

namespace tensord::memory {
namespace {

// Asking the descriptor itself could reach a file system that hangs.
bool names_an_exporter(int descriptor) {
  const Fd info(::open(cat("/proc/self/fdinfo/", descriptor).c_str(), O_RDONLY | O_CLOEXEC));
  if (!info) fail_errno("cannot read /proc/self/fdinfo");
  std::array<char, 512> text{};
  const ssize_t size = ::read(info.get(), text.data(), text.size());
  return size > 0 && std::string_view(text.data(), size).find("\nexp_name:") != std::string_view::npos;
}

bool sync(int descriptor, std::uint64_t edge, bool write) {
  // A guard that writes may read too.
  dma_buf_sync request{edge | (write ? DMA_BUF_SYNC_RW : DMA_BUF_SYNC_READ)};
  return ::ioctl(descriptor, DMA_BUF_IOCTL_SYNC, &request) == 0;
}

bool is_transient(int error) { return error == EINTR || error == EAGAIN; }

}  // namespace

DmaBufFacts inspect_dma_buf(int descriptor) {
  const int flags = ::fcntl(descriptor, F_GETFL);
  if (flags < 0) fail(Code::invalid_argument, "descriptor ", descriptor, " is not open");
  struct statfs file_system {};
  struct stat file {};
  if (!names_an_exporter(descriptor) || ::fstatfs(descriptor, &file_system) != 0 ||
      file_system.f_type != DMA_BUF_MAGIC || ::fstat(descriptor, &file) != 0 || file.st_size <= 0) {
    fail(Code::invalid_argument, "the descriptor is not a DMA-BUF; get one from its device, as VIDIOC_EXPBUF does");
  }
  return {static_cast<std::uint64_t>(file.st_size), (flags & O_ACCMODE) == O_RDWR};
}

bool await_fences(int descriptor, bool write, Nanos timeout) {
  pollfd buffer{.fd = descriptor, .events = static_cast<short>(write ? POLLOUT : POLLIN)};
  if (descriptor < 0 || ::poll(&buffer, 1, 0) > 0) return true;
  const Nanos deadline = later_by(monotonic_now(), timeout);
  while (const Nanos left = time_until(deadline, monotonic_now())) {
    if (await_descriptor(descriptor, buffer.events, left)) return true;
  }
  return false;
}

void begin_cpu_access(int descriptor, bool write) {
  while (!sync(descriptor, DMA_BUF_SYNC_START, write)) {
    if (!is_transient(errno)) fail_errno("cannot begin the CPU's access to a DMA-BUF");
    check_interrupt();
  }
}

void end_cpu_access(int descriptor, bool write) noexcept {
  while (!sync(descriptor, DMA_BUF_SYNC_END, write) && is_transient(errno)) {
  }
}

}  // namespace tensord::memory
