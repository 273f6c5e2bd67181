#include "base/mapped_file.hpp"

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/vfs.h>

#include "base/fail.hpp"
#include "base/sizes.hpp"

namespace tensord {
namespace {

constexpr int kSeals = F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL;

// Reserves `size` bytes of addresses that are congruent to `offset` modulo a huge page, or returns null.
std::byte* reserve_aligned(std::uint64_t offset, std::uint64_t size) {
  void* reserved =
      ::mmap(nullptr, size + huge_page_size(), PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (reserved == MAP_FAILED) return nullptr;
  const std::uint64_t lead = (offset - reinterpret_cast<std::uintptr_t>(reserved)) % huge_page_size();
  std::byte* start = static_cast<std::byte*>(reserved) + lead;
  if (lead != 0) ::munmap(reserved, lead);
  ::munmap(start + size, huge_page_size() - lead);
  return start;
}

}  // namespace

Fd sealed_memfd(const char* label, std::uint64_t size) {
  Fd file(::memfd_create(label, MFD_CLOEXEC | MFD_ALLOW_SEALING));
  // With the default mode, any holder of a read-only descriptor could open it again for writing through /proc.
  if (!file || ::fchmod(file.get(), 0600) != 0 || ::ftruncate(file.get(), static_cast<off_t>(size)) != 0 ||
      ::fcntl(file.get(), F_ADD_SEALS, kSeals) != 0) {
    fail_errno("cannot make ", format_bytes(size), " of shared memory");
  }
  return file;
}

bool is_sealed_memfd(int fd, std::uint64_t size) {
  // The seals come first: only memory files have them, so the other calls cannot reach a file system that hangs.
  const int seals = ::fcntl(fd, F_GET_SEALS);
  struct stat file {};
  struct statfs file_system {};
  return seals >= 0 && (seals & kSeals) == kSeals && ::fstat(fd, &file) == 0 && std::cmp_equal(file.st_size, size) &&
         ::fstatfs(fd, &file_system) == 0 && file_system.f_type == TMPFS_MAGIC;
}

Fd reopen(int fd, bool writable) {
  Fd file(writable ? ::fcntl(fd, F_DUPFD_CLOEXEC, 0) : ::open(cat("/proc/self/fd/", fd).c_str(), O_RDONLY | O_CLOEXEC));
  if (!file)
    fail_errno(writable ? "cannot duplicate a descriptor" : "cannot reopen a descriptor through /proc/self/fd");
  return file;
}

void punch_hole(int fd, std::uint64_t offset, std::uint64_t size) {
  // If this fails, the pages go when the last descriptor and mapping do.
  ::fallocate(fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, static_cast<off_t>(offset), static_cast<off_t>(size));
}

bool can_punch_holes() {
  const Fd file = sealed_memfd("tensord", page_size());
  return ::fallocate(file.get(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, 0, static_cast<off_t>(page_size())) == 0;
}

MappedFile::MappedFile(int fd, std::uint64_t offset, std::uint64_t size, Access access) {
  size = round_up(size, page_size());
  std::byte* place = size >= huge_page_size() && fd >= 0 ? reserve_aligned(offset, size) : nullptr;
  const int sharing = access == Access::copy_on_write ? MAP_PRIVATE | MAP_NORESERVE : MAP_SHARED;
  void* mapped = ::mmap(place, size, access == Access::read ? PROT_READ : PROT_READ | PROT_WRITE,
                        sharing | (fd < 0 ? MAP_ANONYMOUS : 0) | (place != nullptr ? MAP_FIXED : 0), fd,
                        static_cast<off_t>(offset));
  if (mapped == MAP_FAILED) {
    const int error = errno;
    if (place != nullptr) ::munmap(place, size);
    fail_system(cat("cannot map ", format_bytes(size), error == ENOMEM ? " (see ulimit -v and vm.max_map_count)" : ""),
                error);
  }
  data_ = static_cast<std::byte*>(mapped);
  size_ = size;
}

void MappedFile::resize(std::uint64_t size) {
  size = round_up(size, page_size());
  void* moved = ::mremap(data_, size_, size, MREMAP_MAYMOVE);
  if (moved == MAP_FAILED) fail_errno("cannot map ", format_bytes(size));
  data_ = static_cast<std::byte*>(moved);
  size_ = size;
}

MappedFile::~MappedFile() {
  if (data_ != nullptr) ::munmap(data_, size_);
}

}  // namespace tensord
