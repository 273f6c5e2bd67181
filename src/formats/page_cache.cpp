#include "formats/page_cache.hpp"

#include <fcntl.h>
#include <sys/mman.h>

#include <optional>

#include "base/at_exit.hpp"
#include "base/sizes.hpp"

namespace tensord::formats {
namespace {

// mincore calls every page present unless the caller owns the file or may write it. One past the end gives that away.
std::optional<std::vector<bool>> ask_mincore(const InputFile& file, std::span<const std::uint64_t> offsets) {
  const std::uint64_t beyond = round_up(file.size(), huge_page_size());
  // Not a MappedFile: after mlockall(MCL_FUTURE), a mapping that can be read would bring the whole file in.
  void* const mapping = ::mmap(nullptr, beyond + page_size(), PROT_NONE, MAP_SHARED, file.descriptor(), 0);
  if (mapping == MAP_FAILED) return std::nullopt;
  const AtExit unmap([&] { ::munmap(mapping, beyond + page_size()); });
  const auto is_absent = [&](std::uint64_t offset) {
    unsigned char state = 1;
    return ::mincore(static_cast<std::byte*>(mapping) + round_down(offset, page_size()), 1, &state) == 0 &&
           (state & 1) == 0;
  };
  if (!is_absent(beyond)) return std::nullopt;
  std::vector<bool> uncached;
  for (const std::uint64_t offset : offsets) uncached.push_back(is_absent(offset));
  return uncached;
}

// A read that may not wait fails if its page is absent. It also starts to fetch that page, which is dropped again.
std::vector<bool> try_reading(const InputFile& file, std::span<const std::uint64_t> offsets) {
  const int descriptor = file.descriptor();
  char byte = 0;
  const iovec place{&byte, 1};
  std::vector<bool> uncached;
  ::posix_fadvise(descriptor, 0, 0, POSIX_FADV_RANDOM);
  for (const std::uint64_t offset : offsets)
    uncached.push_back(::preadv2(descriptor, &place, 1, static_cast<off_t>(offset), RWF_NOWAIT) < 0 && errno == EAGAIN);
  for (std::size_t at = 0; at < offsets.size(); ++at) {
    const auto page = static_cast<off_t>(round_down(offsets[at], page_size()));
    if (uncached[at] && ::preadv(descriptor, &place, 1, page) == 1)
      ::posix_fadvise(descriptor, page, static_cast<off_t>(page_size()), POSIX_FADV_DONTNEED);
  }
  ::posix_fadvise(descriptor, 0, 0, POSIX_FADV_NORMAL);
  return uncached;
}

}  // namespace

std::vector<bool> find_uncached(const InputFile& file, std::span<const std::uint64_t> offsets) {
  std::optional<std::vector<bool>> answer = ask_mincore(file, offsets);
  return answer ? std::move(*answer) : try_reading(file, offsets);
}

}  // namespace tensord::formats
