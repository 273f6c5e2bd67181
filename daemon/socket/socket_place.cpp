#include "daemon/socket/socket_place.hpp"

#include <fcntl.h>
#include <sys/stat.h>

#include <sstream>

#include "base/fail.hpp"
#include "base/mapped_file.hpp"
#include "base/text.hpp"
#include "wire/socket.hpp"

namespace tensord::daemon {

SocketPlace::SocketPlace(const Listener& listener, Supervisor& supervisor) : path_(listener.path()) {
  std::filesystem::path so_far;
  // What is already gone comes back private.
  for (const auto& name : std::filesystem::path(path_))
    parts_.push_back({so_far /= name, ::geteuid(), ::getegid(), 0700});
  if (!parts_.empty()) parts_.back().mode = 0666;

  const Fd file = supervisor.take(Kept::place);
  if (file && read(file)) return;
  identity_ = listener.identity();
  for (Part& part : parts_) part.look();
  if (file) supervisor.forget(Kept::place, 0);
  supervisor.keep(Kept::place, 0, write().get());
}

std::vector<std::filesystem::path> SocketPlace::paths() const {
  std::vector<std::filesystem::path> paths;
  paths.reserve(parts_.size());
  for (const Part& part : parts_) paths.push_back(part.path);
  return paths;
}

bool SocketPlace::is_taken() const { return parts_.empty() || is_bound(path_); }

Fd SocketPlace::listen_again() const {
  for (std::size_t index = 0; index + 1 < parts_.size(); ++index) parts_[index].make_folder();
  remove_stale_socket(path_);
  Fd socket = wire::listen_on(path_);
  if (::fcntl(socket.get(), F_SETFL, O_NONBLOCK) != 0) fail_errno("cannot set up the socket ", quote(path_));
  parts_.back().set_rights();
  return socket;
}

void SocketPlace::Part::look() {
  struct stat status {};
  if (::stat(path.c_str(), &status) != 0) return;
  user = status.st_uid;
  group = status.st_gid;
  mode = status.st_mode & ALLPERMS;
}

void SocketPlace::Part::make_folder() const {
  struct stat status {};
  if (::lstat(path.c_str(), &status) != 0) {
    if (::mkdir(path.c_str(), 0700) != 0) fail_errno("cannot make the folder ", quote(path.native()));
    return set_rights();
  }
  // In /tmp, anyone could have made it meanwhile.
  if (status.st_uid != user && status.st_uid != 0 && status.st_uid != ::geteuid())
    fail(Code::permission_denied, quote(path.native()), " now belongs to user ", status.st_uid, "; remove it");
}

void SocketPlace::Part::set_rights() const {
  const bool has_group = ::lchown(path.c_str(), user, group) == 0 || ::lchown(path.c_str(), -1, group) == 0;
  // Another group gets no more than everyone.
  const mode_t allowed = has_group ? mode : mode & (~S_IRWXG | (mode & S_IRWXO) << 3);
  if (::chmod(path.c_str(), allowed) != 0) fail_errno("cannot set the mode of ", quote(path.native()));
}

bool SocketPlace::read(const Fd& file) {
  std::string text(4096, '\0');
  text.resize(std::max<ssize_t>(::pread(file.get(), text.data(), text.size(), 0), 0));
  std::istringstream words(text);
  unsigned format = 0;
  words >> format >> identity_;
  std::vector<Part> parts = parts_;
  for (Part& part : parts) words >> part.user >> part.group >> part.mode;
  if (words) parts_ = std::move(parts);
  return static_cast<bool>(words);
}

Fd SocketPlace::write() const {
  std::string text = cat("1 ", identity_);
  for (const Part& part : parts_) text += cat(" ", part.user, " ", part.group, " ", part.mode);
  Fd file = sealed_memfd("tensord-place", text.size());
  if (std::cmp_not_equal(::write(file.get(), text.data(), text.size()), text.size()))
    fail_errno("cannot note where the socket is");
  return file;
}

}  // namespace tensord::daemon
