#include "daemon/disk/value_files.hpp"

#include <dirent.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <xxhash.h>

#include <algorithm>
#include <atomic>
#include <bit>
#include <charconv>

#include "base/fail.hpp"
#include "base/parallel.hpp"
#include "base/sizes.hpp"

namespace tensord::daemon {
namespace {

static_assert(std::endian::native == std::endian::little);

// Both belong to the format.
constexpr std::uint64_t kFileBlock = 4 * kKiB;
constexpr std::uint64_t kPieceBytes = 8 * kMiB;
// Smaller ones go through the page cache.
constexpr std::uint64_t kLeastDirectBytes = 256 * kKiB;
// So that the disk has work while a piece is being summed.
constexpr unsigned kPiecesAtOnce = 4;

enum class Direction { to_file, from_file };

struct Piece {
  Extent extent;
  std::uint64_t in_file = 0;
};

// Where a value's bytes lie in its file.
struct FileLayout {
  explicit FileLayout(const std::vector<Extent>& parts) {
    for (const Extent& part : parts) {
      end = round_up(end, kFileBlock);
      for (std::uint64_t done = 0; done < part.length; done += kPieceBytes)
        pieces.push_back({{part.segment, part.offset + done, std::min(kPieceBytes, part.length - done)}, end + done});
      end += part.length;
    }
  }
  [[nodiscard]] bool has_large_piece() const {
    return std::ranges::any_of(pieces, [](const Piece& piece) { return piece.extent.length >= kLeastDirectBytes; });
  }

  std::vector<Piece> pieces;
  std::uint64_t end = 0;  // The checksum follows.
};

// Returns how many bytes it has moved before the file ended, or before a direct transfer was refused.
std::uint64_t transfer(Direction direction, const Fd& file, void* memory, std::uint64_t size, std::uint64_t in_file) {
  std::uint64_t done = 0;
  while (done < size) {
    std::byte* const at = static_cast<std::byte*>(memory) + done;
    const auto offset = static_cast<off_t>(in_file + done);
    const ssize_t moved = direction == Direction::to_file ? ::pwrite(file.get(), at, size - done, offset)
                                                          : ::pread(file.get(), at, size - done, offset);
    if (moved == 0 || (moved < 0 && errno == EINVAL)) break;
    if (moved < 0 && errno != EINTR)
      fail_errno(direction == Direction::to_file ? "cannot write" : "cannot read", " a value");
    done += std::max<ssize_t>(moved, 0);
  }
  return done;
}

// Returns the value's checksum, or nothing if some of it could not be moved. `direct` may be closed.
std::optional<std::uint64_t> transfer_all(Direction direction, const Fd& file, const Fd& direct,
                                          const FileLayout& layout, std::uint64_t revision,
                                          const ValueFiles::Progress& progress) {
  std::vector<std::uint64_t> sums(layout.pieces.size());
  std::atomic<bool> is_whole = true;
  parallel_for(sums.size(), layout.end > kPieceBytes ? kPiecesAtOnce : 1, [&](std::size_t index) {
    const auto& [extent, in_file] = layout.pieces[index];
    const std::uint64_t lead = extent.offset % page_size();
    const MappedFile mapping(extent.segment->open(true).get(), extent.offset - lead, lead + extent.length,
                             direction == Direction::to_file ? MappedFile::Access::read : MappedFile::Access::write);
    std::byte* const memory = mapping.data() + lead;
    const bool goes_direct = direct && lead == 0 && extent.length >= kLeastDirectBytes;
    std::uint64_t done =
        goes_direct ? transfer(direction, direct, memory, round_down(extent.length, kFileBlock), in_file) : 0;
    done += transfer(direction, file, memory + done, extent.length - done, in_file + done);
    if (done != extent.length) is_whole = false;
    sums[index] = XXH3_64bits(memory, extent.length);
    progress();
  });
  if (!is_whole) return std::nullopt;
  return XXH3_64bits_withSeed(sums.data(), sums.size() * sizeof(std::uint64_t), revision);
}

}  // namespace

Fd ValueFiles::open(std::uint64_t revision, int flags) const {
  return Fd(::openat(folder_.get(), cat(revision).c_str(), flags | O_CLOEXEC | O_NOFOLLOW, 0600));
}

void ValueFiles::write(std::uint64_t revision, const std::vector<Extent>& parts, const Progress& progress) const {
  const FileLayout layout(parts);
  const Fd file = open(revision, O_WRONLY | O_CREAT | O_TRUNC);
  if (!file) fail_errno("cannot make a value's file");
  const Fd direct = layout.has_large_piece() ? open(revision, O_WRONLY | O_DIRECT) : Fd();
  // Writes that lengthen a file take turns. If there is no room, they will say so.
  if (layout.end > kPieceBytes) ::fallocate(file.get(), 0, 0, static_cast<off_t>(layout.end + sizeof(std::uint64_t)));
  std::optional<std::uint64_t> sum = transfer_all(Direction::to_file, file, direct, layout, revision, progress);
  if (!sum || transfer(Direction::to_file, file, &*sum, sizeof *sum, layout.end) != sizeof *sum)
    fail(Code::system, "cannot write a value: the file system takes no more of it");
}

bool ValueFiles::read(std::uint64_t revision, const std::vector<Extent>& parts, const Progress& progress) const {
  const FileLayout layout(parts);
  const Fd file = open(revision, O_RDONLY);
  if (!file && errno == ENOENT) return false;
  if (!file) fail_errno("cannot open its file");
  const Fd direct = layout.has_large_piece() ? open(revision, O_RDONLY | O_DIRECT) : Fd();
  std::uint64_t stored = 0;
  return transfer(Direction::from_file, file, &stored, sizeof stored, layout.end) == sizeof stored &&
         transfer_all(Direction::from_file, file, direct, layout, revision, progress) == stored;
}

void ValueFiles::sync(std::uint64_t revision) const {
  const Fd file = open(revision, O_RDONLY);
  if (!file || ::fsync(file.get()) != 0) fail_errno("cannot make a value durable");
}

void ValueFiles::sync_folder() const {
  if (::fsync(folder_.get()) != 0) fail_errno("cannot make the folder of values durable");
}

// A file that stays is found when the disk is next opened.
void ValueFiles::remove(std::uint64_t revision) const { ::unlinkat(folder_.get(), cat(revision).c_str(), 0); }

std::vector<std::uint64_t> ValueFiles::list(const Progress& progress) const {
  const std::unique_ptr<DIR, int (*)(DIR*)> folder(
      ::fdopendir(::openat(folder_.get(), ".", O_RDONLY | O_DIRECTORY | O_CLOEXEC)), ::closedir);
  if (!folder) fail_errno("cannot list the values");
  std::vector<std::uint64_t> revisions;
  while (const dirent* entry = ::readdir(folder.get())) {
    const std::string_view name = entry->d_name;
    std::uint64_t revision = 0;
    std::from_chars(name.begin(), name.end(), revision);
    if (name == cat(revision)) revisions.push_back(revision);
    progress();
  }
  std::ranges::sort(revisions);
  return revisions;
}

}  // namespace tensord::daemon
