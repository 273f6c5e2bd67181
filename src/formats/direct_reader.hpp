#pragma once

#include <functional>
#include <mutex>
#include <span>
#include <vector>

#include "base/fd.hpp"
#include "base/mapped_file.hpp"
#include "base/sizes.hpp"

namespace tensord::formats {

// Reads parts of files past the page cache. A disk fills only aligned blocks, and tensors lie anywhere in their files,
// so each part passes through memory of the reader's own. Any number of threads may use it.
class DirectReader {
 public:
  // A multiple of the block size of all common disks.
  static constexpr std::uint64_t kDiskBlock = 4 * kKiB;
  // Wherever a part of this size starts, its blocks fit into 4 MiB. That is a whole number of most disks' longest
  // requests, and a block more would take one of its own.
  static constexpr std::uint64_t kLongestPart = 4 * kMiB - kDiskBlock;

  // `file` is open with O_DIRECT. Calls `use` with the bytes, which it may change. Returns false instead if they could
  // not all be read, for whatever reason. An ordinary read then either works or finds the cause.
  [[nodiscard]] bool read(const Fd& file, std::uint64_t offset, std::uint64_t size,
                          const std::function<void(std::span<std::byte>)>& use);

 private:
  // Empty if there is no memory.
  MappedFile take_buffer();

  std::mutex mutex_;
  std::vector<MappedFile> spare_buffers_;
};

}  // namespace tensord::formats
