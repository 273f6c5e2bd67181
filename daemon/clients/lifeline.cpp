#include "daemon/clients/lifeline.hpp"

#include <fcntl.h>
#include <sys/socket.h>

#include <array>
#include <cstring>

#include "base/at_exit.hpp"
#include "base/fail.hpp"
#include "wire/limits.hpp"
#include "wire/socket.hpp"

namespace tensord::daemon {

void require_stream_socket(const Fd& socket, const char* role) {
  const auto option = [&](int name) {
    int value = -1;
    socklen_t size = sizeof value;
    return ::getsockopt(socket.get(), SOL_SOCKET, name, &value, &size) == 0 ? value : -1;
  };
  if (option(SO_DOMAIN) != AF_UNIX || option(SO_TYPE) != SOCK_STREAM || option(SO_ACCEPTCONN) != 0) {
    fail(Code::invalid_argument, "the ", role, " must be one end of a pair of Unix stream sockets");
  }
}

Lifeline::Lifeline(const Fd& socket, Fd& ledger) {
  require_stream_socket(socket, "lifeline");
  socket_.reset(::fcntl(socket.get(), F_DUPFD_CLOEXEC, 0));
  if (!socket_) fail_errno("cannot keep the lifeline");
  // If its other end has been handed to the daemon too, this ends it there. Else the two would keep each other open.
  ::shutdown(socket_.get(), SHUT_WR);
  if (!ledger) ledger = sealed_memfd("tensord-ledger", shared::kLedgerBytes);
  if (!is_sealed_memfd(ledger.get(), shared::kLedgerBytes)) {
    fail(Code::invalid_argument, "the ledger must be a sealed memfd of ", shared::kLedgerBytes, " bytes");
  }
  ledger_ = MappedFile(ledger.get(), 0, shared::kLedgerBytes, MappedFile::Access::write);
  ledger_file_ = reopen(ledger.get(), true);
}

bool Lifeline::outlives_socket() {
  watch_.reset();
  // Or two clients with one file could keep each other alive through the daemon's own descriptors.
  flock lock{.l_type = F_UNLCK, .l_whence = SEEK_SET};
  ::fcntl(ledger_file_.get(), F_OFD_SETLK, &lock);
  lock = {.l_type = F_WRLCK, .l_whence = SEEK_SET, .l_len = 1};
  return ::fcntl(ledger_file_.get(), F_OFD_GETLK, &lock) == 0 && lock.l_type != F_UNLCK;
}

void Lifeline::watch(EventLoop& loop, Task on_news) {
  watch_ = std::make_unique<Watch>(loop, socket_.get(), std::move(on_news));
  watch_->await_readable();
}

Lifeline::News Lifeline::peek(Closer& closer) const {
  std::array<char, wire::kMaxOneWayBytes> space;
  wire::Received received = wire::receive_some(socket_.get(), space, false, MSG_PEEK);
  const AtExit close_the_rest([&] {
    if (received.descriptors) closer.close(*received.descriptors);
  });
  News news{.closed = received.closed, .bytes = received.bytes, .pid = received.sender};
  const std::string_view bytes(space.data(), received.bytes);
  if (!bytes.starts_with(wire::kOneWayMark)) {
    news.bytes = std::min(bytes.find(wire::kOneWayMark), bytes.size());
    return news;
  }

  // A request comes in one piece. Whatever else begins like one counts as release signals.
  std::uint32_t length = 0;
  constexpr std::size_t kStart = 1 + sizeof length;
  if (bytes.size() < kStart) return news;
  std::memcpy(&length, &bytes[1], sizeof length);
  wire::Request request;
  if (length > bytes.size() - kStart || !wire::decode(bytes.substr(kStart, length), request)) return news;
  news.bytes = kStart + length;
  // Otherwise they are a later request's.
  if (request.descriptors != 0 && received.descriptors) news.descriptors = std::move(*received.descriptors);
  news.request = std::move(request);
  return news;
}

void Lifeline::dismiss(std::size_t bytes, Closer& closer) const {
  std::array<char, wire::kMaxOneWayBytes> space;
  wire::Received received = wire::receive_some(socket_.get(), {space.data(), bytes}, false);
  if (received.descriptors) closer.close(*received.descriptors);
}

}  // namespace tensord::daemon
