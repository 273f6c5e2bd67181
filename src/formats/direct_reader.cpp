#include "formats/direct_reader.hpp"

#include <sys/mman.h>

#include <cerrno>

#include "base/fail.hpp"
#include "base/sizes.hpp"

namespace tensord::formats {
namespace {

// A multiple of the block size of all common disks.
constexpr std::uint64_t kDiskBlock = 4 * kKiB;

}  // namespace

bool DirectReader::read(const Fd& file, std::uint64_t offset, std::uint64_t size,
                        const std::function<void(std::span<std::byte>)>& use) {
  const std::uint64_t lead = offset % kDiskBlock;
  const std::uint64_t length = round_up(lead + size, kDiskBlock);
  MappedFile buffer = take_buffer();
  if (buffer.size() < length) return false;
  ssize_t got = 0;
  do {
    got = ::pread(file.get(), buffer.data(), length, static_cast<off_t>(offset - lead));
  } while (got < 0 && errno == EINTR);
  const bool is_whole = got >= 0 && static_cast<std::uint64_t>(got) >= lead + size;
  if (is_whole) use({buffer.data() + lead, size});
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
    MappedFile buffer = MappedFile::zeros(round_up(longest_ + 2 * kDiskBlock, page_size()));
    // If another thread forks during a read, older kernels could leave the bytes in the child's copy of a page.
    if (::madvise(buffer.data(), buffer.size(), MADV_DONTFORK) != 0) return {};
    // A disk takes only so many separate pages in one request.
    ::madvise(buffer.data(), buffer.size(), MADV_HUGEPAGE);
    return buffer;
  } catch (const Error&) {
    return {};
  }
}

}  // namespace tensord::formats
