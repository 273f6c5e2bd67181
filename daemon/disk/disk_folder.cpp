#include "daemon/disk/disk_folder.hpp"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>

#include <algorithm>

#include "base/at_exit.hpp"
#include "base/fail.hpp"
#include "base/sizes.hpp"
#include "base/text.hpp"
#include "daemon/common/log.hpp"

namespace tensord::daemon {
namespace {

constexpr const char* kCatalogueFile = "catalogue.sqlite";
constexpr const char* kLockFile = "lock";
constexpr const char* kValuesFolder = "values";
// Erasing a row takes room too, which removing this file gives when the file system is full.
constexpr const char* kReserveFile = "reserve";
constexpr off_t kReserveBytes = 2 * kMiB;

// With the folders above it, if `with_parents`. Each is durable in its parent.
void make_folder(const std::filesystem::path& path, bool with_parents) {
  if (::access(path.c_str(), F_OK) == 0) return;
  if (with_parents) make_folder(path.parent_path(), true);
  if (::mkdir(path.c_str(), 0700) != 0 && errno != EEXIST) {
    const int error = errno;
    fail(Code::system, "cannot make ", quote(path.native()), ": ", describe_errno(error),
         error == EROFS ? "; under systemd, add it to the service's ReadWritePaths"
                        : "; mount it, or make it for the daemon's user");
  }
  ::fsync(Fd(::open(path.parent_path().c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC)).get());
}

}  // namespace

bool DiskFolder::open(std::uint64_t visit, std::uint64_t new_visit) {
  visit_ = new_visit;
  if (optional_ && ::access(path_.c_str(), F_OK) != 0 && (errno == ENOENT || errno == ENOTDIR)) return false;
  open_files();
  if (visit != 0 && catalogue_ && catalogue_->visit() == visit) return true;
  write_catalogue([&](Catalogue& catalogue) { catalogue.set_visit(visit_); });
  return false;
}

void DiskFolder::open_files() {
  const auto close_all = [this] {
    catalogue_.reset();
    files_.reset();
    catalogue_file_.reset();
    lock_.reset();
    folder_.reset();
  };
  close_all();
  AtExit unlock(close_all);
  make_folder(path_, optional_);
  folder_.reset(::open(path_.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  if (!folder_) fail_errno("cannot open ", quote(path_.native()));
  // On a file of its own, since the folder may be open to others, and SQLite locks the catalogue in its own way.
  lock_ = open_own(kLockFile, O_RDWR | O_CREAT, 0600);
  if (::flock(lock_.get(), LOCK_EX | LOCK_NB) != 0) {
    if (errno != EWOULDBLOCK) fail_errno("cannot lock ", quote(path_.native()));
    fail(Code::system, quote(path_.native()), " is in use by another daemon or pool; give each a folder of its own");
  }
  catalogue_file_ = open_own(kCatalogueFile, O_RDWR | O_CREAT, 0600);
  ::mkdirat(folder_.get(), kValuesFolder, 0700);
  files_ = std::make_shared<ValueFiles>(open_own(kValuesFolder, O_RDONLY | O_DIRECTORY, 0700));
  // SQLite would take whatever lies there, and makes it with the catalogue's mode.
  const std::string log = cat(kCatalogueFile, "-wal");
  std::ignore = open_own(log.c_str(), O_RDWR | O_CREAT, 0600);
  if (const std::string old = cat(kCatalogueFile, "-journal"); ::faccessat(folder_.get(), old.c_str(), F_OK, 0) == 0)
    std::ignore = open_own(old.c_str(), O_RDWR, 0600);
  // A new catalogue would take them all for strays.
  if (::lseek(catalogue_file_.get(), 0, SEEK_END) == 0 && !files_->list([] {}).empty()) {
    fail(Code::system, quote(path_.native()), " has values but no catalogue; restore ", kCatalogueFile,
         ", or delete the folder ", kValuesFolder, " too");
  }
  catalogue_.emplace(path_ / kCatalogueFile);
  if (::fsync(folder_.get()) != 0) fail_errno("cannot make ", quote(path_.native()), " durable");
  unlock.dismiss();
}

void DiskFolder::make_files() {
  open_files();
  if (catalogue_ && !catalogue_->revisions().empty()) {
    catalogue_.reset();
    fail(Code::system, quote(path_.native()), " has appeared, with names, since the daemon began; restart the daemon");
  }
  write_catalogue([&](Catalogue& catalogue) { catalogue.set_visit(visit_); });
}

// Others may be able to write the folder, as in a container's volume.
Fd DiskFolder::open_own(const char* name, int flags, mode_t mode) const {
  const std::string path = quote((path_ / name).native());
  Fd file(::openat(folder_.get(), name, flags | O_CLOEXEC | O_NOFOLLOW, mode));
  struct stat status {};
  if (!file || ::fstat(file.get(), &status) != 0) {
    const int error = errno;
    fail(Code::system, "cannot open ", path, ": ", describe_errno(error),
         error == EROFS ? "; under systemd, add the folder to the service's ReadWritePaths" : "");
  }
  if (status.st_uid != ::geteuid())
    fail(Code::system, path, " belongs to user ", status.st_uid, "; give the folder's files to the daemon's user");
  if ((status.st_mode & 0777) != mode && ::fchmod(file.get(), mode) != 0) fail_errno("cannot make ", path, " private");
  return file;
}

std::uint64_t DiskFolder::file_system_bytes() const {
  std::error_code missing;
  for (std::filesystem::path path = path_;; path = path.parent_path()) {
    const std::uint64_t bytes = std::filesystem::space(path, missing).capacity;
    // Some have no size, such as a tmpfs without a limit.
    if (!missing || !path.has_relative_path()) return missing || bytes == 0 ? kMaxBytes : std::min(bytes, kMaxBytes);
  }
}

Catalogue::Page DiskFolder::page_after(std::uint64_t revision) {
  if (!catalogue_) return {};
  Catalogue::Page page = catalogue_->page_after(revision);
  if (!page.damaged.empty()) {
    log::warning(page.damaged.size(), " rows of the catalogue in ", quote(path_.native()),
                 " are damaged, and their names are lost");
    apply({.erased = page.damaged}, [] {});
  }
  return page;
}

void DiskFolder::apply(const DiskChange& change, const Progress& progress) {
  in_doubt_ = false;
  if (!catalogue_) make_files();
  if (struct stat status{}; ::fstat(catalogue_file_.get(), &status) == 0 && status.st_nlink == 0)
    fail(Code::system, quote(path_.native()), " has been deleted or emptied; restart the daemon");
  if (!change.rows.empty()) keep_reserve();

  std::vector<std::uint64_t> made;
  const auto remove_made = [&] {
    for (const std::uint64_t revision : made) files_->remove(revision);
  };
  AtExit undo(remove_made);
  for (std::size_t index = 0; index < change.rows.size() && catalogue_; ++index) {
    const CatalogueRow& row = change.rows[index];
    // An evictable row's file may be one that a power cut has damaged.
    if (catalogue_->has(row.revision, row.persistent)) continue;
    if (!catalogue_->has(row.revision, false)) made.push_back(row.revision);
    files_->write(row.revision, change.values[index], progress);
  }
  for (const CatalogueRow& row : change.rows) {
    if (change.durable) files_->sync(row.revision);
    progress();
  }
  if (change.durable && !change.rows.empty()) files_->sync_folder();
  try {
    write_catalogue([&](Catalogue& catalogue) { catalogue.change(change.rows, change.erased, change.durable); });
  } catch (const Error& error) {
    // After a failed sync, the rows may yet be found by a later daemon.
    in_doubt_ = error.code() != Code::out_of_memory;
    if (in_doubt_) undo.dismiss();
    throw;
  }
  undo.dismiss();
  for (const std::uint64_t revision : change.erased) {
    files_->remove(revision);
    progress();
  }
}

void DiskFolder::remove_strays(const Progress& progress) {
  if (!catalogue_) return;
  std::vector<std::uint64_t> strays;
  std::ranges::set_difference(files_->list(progress), catalogue_->revisions(), std::back_inserter(strays));
  for (const std::uint64_t revision : strays) {
    files_->remove(revision);
    progress();
  }
}

void DiskFolder::keep_reserve() {
  if (has_reserve_) return;
  const Fd file = open_own(kReserveFile, O_RDWR | O_CREAT, 0600);
  if (const int error = ::posix_fallocate(file.get(), 0, kReserveBytes); error != 0) fail_system("cannot write", error);
  has_reserve_ = true;
}

template <class Write>
void DiskFolder::write_catalogue(const Write& write) {
  if (!catalogue_) return;
  try {
    return write(*catalogue_);
  } catch (const Error& error) {
    if (error.code() != Code::out_of_memory || ::unlinkat(folder_.get(), kReserveFile, 0) != 0) throw;
  }
  has_reserve_ = false;
  write(*catalogue_);
}

}  // namespace tensord::daemon
