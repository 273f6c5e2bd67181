#pragma once

#include <cstddef>
#include <cstdint>
#include <utility>

#include "base/fd.hpp"

namespace tensord {

// A memfd of a fixed size that only its owner's user can open again.
Fd sealed_memfd(const char* label, std::uint64_t size);
// Whether nobody can make a mapping of the first `size` bytes of this descriptor fault.
bool is_sealed_memfd(int fd, std::uint64_t size);
// Another descriptor for a writable file. A read-only one cannot be used to map it for writing.
Fd reopen(int fd, bool writable);
// Frees the file's pages, also under mappings of it, which read zeros afterwards.
void punch_hole(int fd, std::uint64_t offset, std::uint64_t size);
// Some sandboxes, such as gVisor, refuse it.
bool can_punch_holes();

// Owns a mapping of a file. One of a huge page or more is aligned to it, or the kernel would map it in small pages.
class MappedFile {
 public:
  enum class Access { read, write, copy_on_write };

  MappedFile() = default;
  MappedFile(int fd, std::uint64_t offset, std::uint64_t size, Access access);
  // Private memory that takes no room until it is written.
  static MappedFile zeros(std::uint64_t size) { return {-1, 0, size, Access::copy_on_write}; }
  MappedFile(MappedFile&& other) noexcept { *this = std::move(other); }
  MappedFile& operator=(MappedFile&& other) noexcept {
    std::swap(data_, other.data_);
    std::swap(size_, other.size_);
    return *this;
  }
  ~MappedFile();

  // It may move, and keeps the pages that it has mapped.
  void resize(std::uint64_t size);

  [[nodiscard]] std::byte* data() const { return data_; }
  [[nodiscard]] std::uint64_t size() const { return size_; }

 private:
  std::byte* data_ = nullptr;
  std::uint64_t size_ = 0;
};

}  // namespace tensord
