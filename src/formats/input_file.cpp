#include "formats/input_file.hpp"

#include <fcntl.h>
#include <sys/stat.h>

#include <algorithm>
#include <ctime>
#include <filesystem>
#include <span>

#include "base/sizes.hpp"

namespace tensord::formats {
namespace {

std::uint64_t nanoseconds(const timespec& time) {
  return static_cast<std::uint64_t>(time.tv_sec) * 1'000'000'000 + static_cast<std::uint64_t>(time.tv_nsec);
}

// Files are dated by a clock that ticks every few milliseconds, so a second write in the same tick would leave the
// stamp as it is. Once that tick is over, every write shows.
void outwait_tick_of(std::uint64_t changed_ns) {
  constexpr std::uint64_t kLongestTickNs = 10'000'000;
  constexpr timespec kPause{0, 500'000};
  for (std::uint64_t waited = 0; waited <= kLongestTickNs; waited += kPause.tv_nsec) {
    timespec now{};
    ::clock_gettime(CLOCK_REALTIME_COARSE, &now);
    if (changed_ns < nanoseconds(now) || changed_ns > nanoseconds(now) + kLongestTickNs) return;
    ::nanosleep(&kPause, nullptr);
  }
}

}  // namespace

InputFile::InputFile(std::string path) : path_(std::move(path)) {
  open();
  outwait_tick_of(stamp_.changed_ns);
}

InputFile::InputFile(std::string path, const FileStamp& expected) : path_(std::move(path)) {
  open();
  if (stamp_ != expected) fail_changed(stamp_.size < expected.size ? "shrank" : "changed");
}

void InputFile::open() {
  // Without O_NONBLOCK, opening a FIFO would wait for a writer.
  fd_.reset(::open(path_.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK | O_NOCTTY));
  if (!fd_) {
    const int error = errno;
    std::error_code not_a_link;
    const std::filesystem::path target = std::filesystem::read_symlink(path_, not_a_link);
    if (error == ENOENT && !not_a_link) {
      fail_load(Code::not_found, path_, "it is a link to ", quote(target.native()),
                ", which is missing; copy or mount the link's target too");
    }
    fail_system(cat("cannot load ", quote(path_)), error);
  }
  stamp_ = current_stamp();
}

Fd InputFile::open_direct() const {
  Fd direct(::open(path_.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK | O_NOCTTY | O_DIRECT));
  struct stat first {};
  struct stat second {};
  const bool is_same = direct && ::fstat(fd_.get(), &first) == 0 && ::fstat(direct.get(), &second) == 0 &&
                       first.st_dev == second.st_dev && first.st_ino == second.st_ino;
  return is_same ? std::move(direct) : Fd();
}

FileStamp InputFile::current_stamp() const {
  struct stat status {};
  if (::fstat(fd_.get(), &status) != 0) fail_errno("cannot load ", quote(path_));
  if (S_ISDIR(status.st_mode)) reject("it is a folder, not a file");
  if (!S_ISREG(status.st_mode)) reject("it is a pipe or a device, not a regular file; save its data to a file first");
  return {status.st_ino, static_cast<std::uint64_t>(status.st_size), nanoseconds(status.st_mtim),
          nanoseconds(status.st_ctim)};
}

std::string InputFile::read(std::uint64_t offset, std::uint64_t count) const {
  if (offset >= size() || count == 0) return {};
  std::string bytes(std::min(count, size() - offset), '\0');
  read_scattered(offset, {{bytes.data(), bytes.size()}});
  return bytes;
}

void InputFile::read_scattered(std::uint64_t offset, std::vector<iovec> places) const {
  for (std::span<iovec> pieces = places; !pieces.empty();) {
    const ssize_t got = ::preadv(fd_.get(), pieces.data(), static_cast<int>(pieces.size()), static_cast<off_t>(offset));
    if (got < 0 && errno == EINTR) continue;
    if (got < 0) fail_errno("cannot read ", quote(path_));
    if (got == 0) fail_changed("shrank");
    offset += got;
    auto left = static_cast<std::size_t>(got);
    for (; !pieces.empty() && left >= pieces[0].iov_len; pieces = pieces.subspan(1)) left -= pieces[0].iov_len;
    if (left != 0) pieces[0] = {static_cast<std::byte*>(pieces[0].iov_base) + left, pieces[0].iov_len - left};
  }
}

void InputFile::require_unchanged() const {
  if (const FileStamp now = current_stamp(); now != stamp_) fail_changed(now.size < size() ? "shrank" : "changed");
}

void InputFile::require_size(std::uint64_t end, std::string_view what) const {
  if (end <= size()) return;
  reject("it is truncated: ", what, " ends at byte ", end, ", but the file has only ", size(), " bytes (",
         format_bytes(end - size()), " too few); download or copy it again");
}

void InputFile::fail_changed(std::string_view how) const {
  fail_load(Code::changed, path_, "it ", how, " while it was being read; load it again once it is complete");
}

}  // namespace tensord::formats
