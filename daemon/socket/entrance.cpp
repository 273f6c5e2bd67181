#include "daemon/socket/entrance.hpp"

#include <sys/inotify.h>
#include <sys/socket.h>

#include <array>

#include "base/text.hpp"
#include "daemon/common/log.hpp"

namespace tensord::daemon {
namespace {

// Whoever is removing the folder would fail if the socket came back under their hands.
constexpr Nanos kTimeToFinishRemoving = 250 * kMillisecond;

// The last close of one takes some 10 ms, which would be added to each restart. It may give none.
Fd stored_inotify(Supervisor& supervisor) {
  Fd instance = supervisor.take(Kept::inotify);
  if (instance) return instance;
  instance.reset(::inotify_init1(IN_CLOEXEC | IN_NONBLOCK));
  if (instance) supervisor.keep(Kept::inotify, 0, instance.get());
  return instance;
}

}  // namespace

Entrance::Entrance(EventLoop& loop, const Listener& listener, const SocketPlace& place, Supervisor& supervisor,
                   std::function<void(Fd)> on_connection, Task on_restored)
    : loop_(loop),
      place_(place),
      supervisor_(supervisor),
      on_connection_(std::move(on_connection)),
      on_restored_(std::move(on_restored)),
      first_watch_(loop, listener.fd(), [this, first = listener.fd()] { accept(first, first_watch_); }),
      replacement_(supervisor.take(Kept::replacement)),
      accept_again_(loop, [this] { await_connections(); }),
      changes_(stored_inotify(supervisor)),
      check_again_(loop, [this] { check_place(); }) {
  if (replacement_) serve_replacement();
  if (changes_) changes_watch_.emplace(loop, changes_.get(), [this] { on_change(); }).await_readable();
}

void Entrance::open() {
  await_connections();
  check_place();
}

void Entrance::accept(int listener, Watch& watch) {
  Fd socket(::accept4(listener, nullptr, nullptr, SOCK_CLOEXEC));
  try {
    if (!socket && errno != EAGAIN && errno != EINTR && errno != ECONNABORTED) fail_errno("cannot accept a connection");
    if (socket) on_connection_(std::move(socket));
    watch.await_readable();
  } catch (const Error& error) {
    log::warning(error.what());
    accept_again_.set(monotonic_now() + 100 * kMillisecond);
  }
}

void Entrance::await_connections() {
  first_watch_.await_readable();
  if (replacement_watch_) replacement_watch_->await_readable();
}

void Entrance::serve_replacement() {
  replacement_watch_.emplace(loop_, replacement_.get(), [this] { accept(replacement_.get(), *replacement_watch_); });
}

void Entrance::on_change() {
  std::array<char, 4096> events;
  while (::read(changes_.get(), events.data(), events.size()) > 0) {
  }
  changes_watch_->await_readable();
  check_again_.set(std::min(check_again_.instant(), monotonic_now() + kTimeToFinishRemoving));
}

void Entrance::check_place() {
  try {
    if (!place_.is_taken()) restore();
    last_problem_.clear();
    // It may have gone again before it was watched.
    if (watch_place() && place_.is_taken()) return;
  } catch (const Error& error) {
    if (std::exchange(last_problem_, error.what()) != error.what())
      log::at(log::Level::error, "the socket is gone, and new clients cannot connect until it is back: ", error.what());
  }
  check_again_.set(monotonic_now() + kSecond);
}

void Entrance::restore() {
  Fd socket = place_.listen_again();
  if (replacement_) supervisor_.forget(Kept::replacement, 0);
  supervisor_.keep(Kept::replacement, 0, socket.get());
  replacement_watch_.reset();
  replacement_ = std::move(socket);
  serve_replacement();
  await_connections();
  log::warning("the socket ", quote(place_.paths().back().native()), " had gone, and has been made again");
  on_restored_();
}

// Returns false if it cannot, as when the user is out of inotify instances.
bool Entrance::watch_place() {
  const std::vector<std::filesystem::path> paths = place_.paths();
  if (paths.empty()) return true;
  for (const auto& path : paths) ::inotify_add_watch(changes_.get(), path.c_str(), IN_MOVE_SELF);
  // A file that is in use is not deleted. Only its count of links changes.
  return ::inotify_add_watch(changes_.get(), paths.back().c_str(), IN_MOVE_SELF | IN_ATTRIB) >= 0;
}

}  // namespace tensord::daemon
