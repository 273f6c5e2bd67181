#include "formats/direct_reader.hpp"

#include <sys/mman.h>

#include <cerrno>

#include "base/fail.hpp"

namespace tensord::formats {
namespace {

// A disk takes only so many separate pages in one request, so reads go into huge ones, which have this size.
constexpr std::uint64_t kBufferAlignment = 2 * kMiB;

}  // namespace

bool DirectReader::read(const Fd& file, std::uint64_t offset, std::uint64_t size,
                        const std::function<void(std::span<std::byte>)>& use) {
  const std::uint64_t lead = offset % kDiskBlock;
  const std::uint64_t length = round_up(lead + size, kDiskBlock);
  MappedFile buffer = take_buffer();
  if (buffer.size() < kBufferAlignment + length) return false;
  std::byte* const blocks = buffer.data() + -reinterpret_cast<std::uintptr_t>(buffer.data()) % kBufferAlignment;
  ssize_t got = 0;
  do {
    got = ::pread(file.get(), blocks, length, static_cast<off_t>(offset - lead));
  } while (got < 0 && errno == EINTR);
  const bool is_whole = got >= 0 && static_cast<std::uint64_t>(got) >= lead + size;
  if (is_whole) use({blocks + lead, size});
  const std::scoped_lock lock(mutex_);
  spare_buffers_.push_back(std::move(buffer));
  return is_whole;
}

MappedFile DirectReader::take_buffer() {
  if (const std::scoped_lock lock(mutex_); !spare_buffers_.empty()) {
    MappedFile buffer = std::move(spare_buffers_.back());
    spare_buffers_.pop_back();
    return buffer;
  }
  try {
    MappedFile buffer = MappedFile::zeros(kBufferAlignment + kLongestPart + kDiskBlock);
    // If another thread forks during a read, older kernels could leave the bytes in the child's copy of a page.
    if (::madvise(buffer.data(), buffer.size(), MADV_DONTFORK) != 0) return {};
    ::madvise(buffer.data(), buffer.size(), MADV_HUGEPAGE);
    return buffer;
  } catch (const Error&) {
    return {};
  }
}

}  // namespace tensord::formats
