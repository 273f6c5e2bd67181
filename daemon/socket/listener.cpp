#include "daemon/socket/listener.hpp"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>

#include <cstring>
#include <filesystem>

#include "base/at_exit.hpp"
#include "base/fail.hpp"
#include "base/text.hpp"
#include "wire/socket.hpp"

namespace tensord::daemon {
namespace {

[[noreturn]] void fail_taken(const std::string& path) {
  fail(Code::already_exists, "another daemon already serves ", quote(path), "; stop it, or choose another socket");
}

bool is_at(int fd, const std::string& path) {
  struct stat open {};
  struct stat named {};
  return ::fstat(fd, &open) == 0 && ::stat(path.c_str(), &named) == 0 && open.st_dev == named.st_dev &&
         open.st_ino == named.st_ino;
}

// Containers that share a network, and so these names, may each mean another file by the same path.
sockaddr_un claim_on(const std::string& path) {
  namespace fs = std::filesystem;
  std::error_code ignored;
  std::string place = fs::weakly_canonical(fs::absolute(path, ignored), ignored);
  if (place.empty()) place = path;
  for (const char* context : {"/", "/proc/self/ns/mnt"}) {
    if (struct stat status{}; ::stat(context, &status) == 0) place += cat(" ", status.st_dev, " ", status.st_ino);
  }
  sockaddr_un address{.sun_family = AF_UNIX};
  cat("tensord-", ::geteuid(), "-", std::hash<std::string>()(place))
      .copy(address.sun_path + 1, sizeof address.sun_path - 1);
  return address;
}

}  // namespace

Listener::Listener(const std::string& path) : path_(path), lock_path_(path + ".lock") {
  if (!claim()) fail_taken(path);
  // A folder that cannot be made shows as a lock that cannot be opened.
  std::error_code ignored;
  std::filesystem::create_directories(std::filesystem::path(path).parent_path(), ignored);
  lock();
  AtExit unlock([this] { ::unlink(lock_path_.c_str()); });
  remove_stale_socket(path);
  socket_ = wire::listen_on(path);
  // Rights are per pool, so anyone who can reach the socket may knock.
  if (::chmod(path.c_str(), 0666) != 0 || ::fcntl(socket_.get(), F_SETFL, O_NONBLOCK) != 0) {
    fail_errno("cannot set up the socket ", quote(path));
  }
  unlock.dismiss();
}

Listener::Listener(Fd socket, Supervisor& supervisor)
    : lock_(supervisor.take(Kept::lock)), socket_(std::move(socket)), stays_(true) {
  sockaddr_un address{};
  socklen_t size = sizeof address;
  if (::getsockname(socket_.get(), reinterpret_cast<sockaddr*>(&address), &size) != 0 ||
      ::fcntl(socket_.get(), F_SETFL, O_NONBLOCK) != 0) {
    fail_errno("cannot use the inherited socket");
  }
  path_.assign(address.sun_path, ::strnlen(address.sun_path, sizeof address.sun_path));
  // Unless the keeper has.
  claim();
}

void Listener::leave_with(const Supervisor& supervisor) {
  supervisor.keep(Kept::lock, 0, lock_.get());
  supervisor.keep(Kept::listener, 0, socket_.get());
  stays_ = true;
}

Listener::~Listener() {
  if (stays_) return;
  claim_.reset();
  socket_.reset();
  // If the folder was wiped, these paths may now be another daemon's.
  const bool has_lock = is_at(lock_.get(), lock_path_);
  std::error_code ignored;
  if (std::filesystem::is_socket(path_, ignored) && (has_lock || !is_bound(path_))) ::unlink(path_.c_str());
  if (has_lock) ::unlink(lock_path_.c_str());
}

std::string Listener::identity() const {
  const std::filesystem::path path(path_);
  struct stat folder {};
  // If the folder has been wiped, or the socket is abstract, the socket's own number will do.
  if (path_.empty() || ::stat((path.parent_path() / ".").c_str(), &folder) != 0) ::fstat(socket_.get(), &folder);
  return cat(folder.st_dev, "-", folder.st_ino, "-", std::hash<std::string>()(path.filename()) % 1000000007);
}

void Listener::lock() {
  // A daemon that is stopping may remove the file between this open and this lock.
  do {
    lock_.reset(::open(lock_path_.c_str(), O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0600));
    if (!lock_) fail_errno("cannot open the socket's lock ", quote(lock_path_));
    if (::flock(lock_.get(), LOCK_EX | LOCK_NB) == 0) continue;
    if (errno == EWOULDBLOCK) fail_taken(path_);
    fail_errno("cannot lock ", quote(lock_path_));
  } while (!is_at(lock_.get(), lock_path_));
}

// Returns false if this user has claimed it already. Anyone can take such a name, so another's counts for nothing.
bool Listener::claim() {
  const sockaddr_un address = claim_on(path_);
  const auto* name = reinterpret_cast<const sockaddr*>(&address);
  Fd socket(::socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
  if (::bind(socket.get(), name, sizeof address) == 0 && ::listen(socket.get(), SOMAXCONN) == 0) {
    claim_ = std::move(socket);
    return true;
  }
  ucred holder{};
  socklen_t size = sizeof holder;
  return stays_ || ::connect(socket.get(), name, sizeof address) != 0 ||
         ::getsockopt(socket.get(), SOL_SOCKET, SO_PEERCRED, &holder, &size) != 0 || holder.uid != ::geteuid();
}

// The kernel looks for the socket before it compares their types.
bool is_bound(const std::string& path) {
  sockaddr_un address{.sun_family = AF_UNIX};
  path.copy(address.sun_path, sizeof address.sun_path);
  const Fd probe(::socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0));
  return ::connect(probe.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address) == 0 ||
         !wire::nobody_listens(errno);
}

void remove_stale_socket(const std::string& path) {
  struct stat status {};
  if (::lstat(path.c_str(), &status) != 0) return;
  if (!S_ISSOCK(status.st_mode)) {
    fail(Code::invalid_argument, quote(path), " exists and is not a socket; remove it, or choose another path");
  }
  if (is_bound(path)) fail_taken(path);
  if (::unlink(path.c_str()) != 0) fail_errno("cannot remove the stale socket ", quote(path));
}

}  // namespace tensord::daemon
