#include "connection/lifeline.hpp"

#include <fcntl.h>
#include <linux/sockios.h>
#include <poll.h>
#include <sys/ioctl.h>
#include <sys/socket.h>

#include "base/fail.hpp"
#include "base/sizes.hpp"
#include "wire/limits.hpp"
#include "wire/socket.hpp"

namespace tensord::detail {
namespace {

// A hold takes up to ten bytes.
constexpr std::size_t kHoldsInOneRelease = (wire::kMaxOneWayBytes - 48) / 10;

// As the kernel counts them: a write takes some hundred bytes, however short it is.
int unread_bytes(int socket) {
  int bytes = 0;
  ::ioctl(socket, SIOCOUTQ, &bytes);
  return bytes;
}

}  // namespace

// The lock needs a description of its own, because the daemon shares the ledger's first.
MappedFile make_presence(const Fd& ledger) noexcept {
  try {
    const Fd own = reopen(ledger.get(), false);
    const flock first_byte{.l_type = F_RDLCK, .l_whence = SEEK_SET, .l_len = 1};
    if (::fcntl(own.get(), F_OFD_SETLK, &first_byte) != 0) return {};
    return {own.get(), 0, page_size(), MappedFile::Access::read};
  } catch (const Error&) {
    return {};
  }
}

Lifeline::State Lifeline::state() const {
  if (!socket_) return State::daemon_gone;
  pollfd hung_up{.fd = socket_.get()};
  if (hung_up.fd < 0) return State::taken_away;
  return ::poll(&hung_up, 1, 0) > 0 ? State::daemon_gone : State::holds;
}

// One unread release signal does for any number, and more would fill the socket. Looking for one costs a system call.
void Lifeline::signal_release() noexcept {
  constexpr unsigned kSignalsBetweenLooks = 16;
  const int socket = socket_.get();
  if (signals_in_a_row_ == kSignalsBetweenLooks) {
    if (unread_bytes(socket) > 0) return;
    signals_in_a_row_ = 0;
  }
  signal_owed_ = !backlog_.empty() || (wire::send_some(socket, "!", {}, false) < 0 && errno == EAGAIN);
  if (!signal_owed_) ++signals_in_a_row_;
}

void Lifeline::add(wire::Call request) noexcept {
  const auto* release = std::get_if<wire::Release>(&request);
  auto* earlier = release != nullptr && !backlog_.empty() ? std::get_if<wire::Release>(&backlog_.back()) : nullptr;
  if (earlier != nullptr && earlier->holds.size() + release->holds.size() <= kHoldsInOneRelease) {
    earlier->holds.insert(earlier->holds.end(), release->holds.begin(), release->holds.end());
  } else {
    backlog_.push_back(std::move(request));
    send_backlog();
  }
}

bool Lifeline::send_fork(const wire::Fork& fork, std::span<const int> descriptors) noexcept {
  return send(fork, descriptors);
}

void Lifeline::send_backlog() noexcept {
  if (state() != State::holds) backlog_.clear();
  while (!backlog_.empty() && has_room() && send(backlog_.front())) backlog_.pop_front();
  if (signal_owed_) signal_release();
}

// A write this short is never split.
bool Lifeline::send(const wire::Call& request, std::span<const int> descriptors) {
  std::string bytes(1, wire::kOneWayMark);
  wire::append_frame(
      wire::Request{
          .id = ++last_one_way_id_, .descriptors = static_cast<std::uint32_t>(descriptors.size()), .call = request},
      bytes);
  signals_in_a_row_ = 0;
  return wire::send_some(socket_.get(), bytes, descriptors, false) > 0;
}

// Half of the socket is kept for forks, which cannot wait.
bool Lifeline::has_room() const {
  const int socket = socket_.get();
  int capacity = 0;
  socklen_t size = sizeof capacity;
  ::getsockopt(socket, SOL_SOCKET, SO_SNDBUF, &capacity, &size);
  return unread_bytes(socket) < capacity / 2;
}

// Closing would not be enough while a child that has yet to call exec has a copy.
void Lifeline::cut() noexcept {
  ::shutdown(socket_.get(), SHUT_RDWR);
  close();
}

void Lifeline::close() noexcept {
  socket_.reset();
  backlog_.clear();
  signal_owed_ = false;
}

}  // namespace tensord::detail
