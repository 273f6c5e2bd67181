#include "daemon/commit/revision_marks.hpp"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>

#include <algorithm>
#include <array>
#include <charconv>

#include "base/fd.hpp"
#include "base/text.hpp"
#include "base/time.hpp"
#include "daemon/common/log.hpp"
#include "wire/state_folder.hpp"

namespace tensord::daemon {
namespace {

constexpr std::string_view kMarkStart = "tensord revisions 1 ";
constexpr std::size_t kMarkDigits = 16;
// How far ahead a mark is put. As microseconds it is 17 s.
constexpr std::uint64_t kRevisionsPerMark = 1 << 24;
// A clock that is past the year 2112 is wrong, and a mark that is half as high again is damaged.
constexpr std::uint64_t kLatestClock = 1ULL << 52;
constexpr std::uint64_t kHighestMark = kLatestClock + kLatestClock / 2;

// In a folder such as /tmp, anyone could have put something in its place.
Fd open_mark(const std::filesystem::path& path, int flags) {
  Fd file(::open(path.c_str(), flags | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK, 0600));
  struct stat status {};
  const bool is_own = ::fstat(file.get(), &status) == 0 && S_ISREG(status.st_mode) && status.st_uid == ::geteuid() &&
                      status.st_nlink == 1;
  return is_own ? std::move(file) : Fd();
}

// 0 if the file holds none.
std::uint64_t read_mark(const Fd& file) {
  std::array<char, kMarkStart.size() + kMarkDigits> line{};
  const bool whole = std::cmp_equal(::pread(file.get(), line.data(), line.size(), 0), line.size());
  const std::string_view before_format = kMarkStart.substr(0, kMarkStart.size() - 2);
  std::uint64_t mark = 0;
  if (whole && std::string_view(line.data(), line.size()).starts_with(before_format))
    std::from_chars(line.data() + kMarkStart.size(), line.data() + line.size(), mark);
  return mark <= kHighestMark ? mark : 0;
}

bool raise_mark(const std::filesystem::path& path, std::uint64_t mark) {
  const Fd file = open_mark(path, O_RDWR | O_CREAT);
  if (!file) return false;
  ::flock(file.get(), LOCK_EX);
  if (read_mark(file) >= mark) return true;
  const std::string line = cat(kMarkStart, std::string(kMarkDigits - cat(mark).size(), '0'), mark, "\n");
  return std::cmp_equal(::pwrite(file.get(), line.data(), line.size(), 0), line.size());
}

}  // namespace

RevisionMarks::RevisionMarks(const std::string& socket, bool trust_systemd)
    : beside_socket_(socket.empty() ? "" : socket + ".revisions") {
  if (const auto folder = wire::state_folder(trust_systemd); !folder.empty()) in_state_folder_ = folder / "revisions";
}

std::uint64_t RevisionMarks::floor() const {
  timespec now{};
  ::clock_gettime(CLOCK_REALTIME, &now);
  const std::uint64_t clock =
      std::max<std::int64_t>(now.tv_sec, 0) * (kSecond / kMicrosecond) + now.tv_nsec / kMicrosecond;
  return std::max({std::min(clock, kLatestClock), read_mark(open_mark(beside_socket_, O_RDONLY)),
                   read_mark(open_mark(in_state_folder_, O_RDONLY))});
}

bool RevisionMarks::cover(std::uint64_t revision) {
  if (revision <= covered_) return false;
  covered_ = revision + kRevisionsPerMark;
  restore();
  return true;
}

void RevisionMarks::restore() const {
  std::error_code ignored;
  std::filesystem::create_directories(in_state_folder_.parent_path(), ignored);
  const bool beside_socket = raise_mark(beside_socket_, covered_);
  if (raise_mark(in_state_folder_, covered_) || beside_socket) return;
  log::warning("cannot write ", quote(beside_socket_.native()), " or ", quote(in_state_folder_.native()),
               ", so revisions rise across a full stop only if the clock does; set XDG_STATE_HOME to a folder of this "
               "user");
}

void RevisionMarks::flush() const {
  for (const auto* path : {&beside_socket_, &in_state_folder_}) ::fsync(open_mark(*path, O_RDONLY).get());
}

}  // namespace tensord::daemon
