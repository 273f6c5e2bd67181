#include "wire/socket.hpp"

#include <fcntl.h>
#include <sys/socket.h>
#include <sys/un.h>

#include <cstring>

#include "base/fail.hpp"
#include "base/text.hpp"
#include "wire/limits.hpp"

namespace tensord::wire {
namespace {

// A peer that made the socket can have the kernel add a descriptor for itself to each read.
constexpr int kScmPidfd = 4;

// As many as one write can carry. The kernel would close those that do not fit on the reading thread, which can block.
constexpr std::size_t kScmMaxFd = 253;

template <std::size_t kDescriptors>
struct ControlSpace {
  alignas(cmsghdr) char bytes[CMSG_SPACE(kDescriptors * sizeof(int))];
};

sockaddr_un address_of(const std::string& path) {
  sockaddr_un address{.sun_family = AF_UNIX};
  if (path.empty() || path.size() >= sizeof address.sun_path || path.find('\0') != std::string::npos) {
    fail(Code::invalid_argument, "the socket path ", quote(path), " must have 1 to ", sizeof address.sun_path - 1,
         " bytes; choose a shorter one");
  }
  path.copy(address.sun_path, path.size());
  return address;
}

[[noreturn]] void fail_unannounced() {
  fail(Code::invalid_argument, "malformed frame: descriptors came that no frame announced");
}

Fd new_socket(int flags = 0) {
  Fd socket(::socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | flags, 0));
  if (!socket) fail_errno("cannot make a socket");
  return socket;
}

Fd connect_with(const std::string& path, int flags) {
  const sockaddr_un address = address_of(path);
  Fd socket = new_socket(flags);
  while (::connect(socket.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address) != 0) {
    const int error = errno;
    if (error == EINTR) continue;
    socket.reset();
    errno = error;
    break;
  }
  return socket;
}

}  // namespace

Fd connect_to(const std::string& path) { return connect_with(path, 0); }

Fd connect_at_once(const std::string& path) {
  Fd socket = connect_with(path, SOCK_NONBLOCK);
  if (socket) ::fcntl(socket.get(), F_SETFL, 0);
  return socket;
}

bool nobody_listens(int error) { return error == ENOENT || error == ECONNREFUSED || error == ENOTDIR; }

Fd listen_on(const std::string& path) {
  const sockaddr_un address = address_of(path);
  Fd socket = new_socket();
  if (::bind(socket.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address) != 0 ||
      ::listen(socket.get(), SOMAXCONN) != 0) {
    fail_errno("cannot listen on ", quote(path));
  }
  return socket;
}

std::pair<Fd, Fd> socket_pair() {
  int ends[2];
  if (::socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) != 0) fail_errno("cannot make a socket pair");
  return {Fd(ends[0]), Fd(ends[1])};
}

ssize_t send_some(int socket, std::string_view bytes, std::span<const int> descriptors, bool wait) {
  const int flags = MSG_NOSIGNAL | (wait ? 0 : MSG_DONTWAIT);
  if (descriptors.empty()) return ::send(socket, bytes.data(), bytes.size(), flags);

  ControlSpace<kMaxDescriptors> control{};
  iovec data{const_cast<char*>(bytes.data()), bytes.size()};
  msghdr message{.msg_iov = &data,
                 .msg_iovlen = 1,
                 .msg_control = control.bytes,
                 .msg_controllen = CMSG_SPACE(descriptors.size_bytes())};
  cmsghdr* header = CMSG_FIRSTHDR(&message);
  *header = {.cmsg_len = CMSG_LEN(descriptors.size_bytes()), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
  std::memcpy(CMSG_DATA(header), descriptors.data(), descriptors.size_bytes());
  return ::sendmsg(socket, &message, flags);
}

bool send_all(int socket, std::string_view bytes, std::span<const int> descriptors) {
  while (!bytes.empty()) {
    const ssize_t sent = send_some(socket, bytes, descriptors, true);
    if (sent < 0 && errno == EINTR) continue;
    if (sent < 0) return false;
    bytes.remove_prefix(sent);
    descriptors = {};
  }
  return true;
}

Received receive_some(int socket, std::span<char> space, bool wait, int flags) {
  // And some room for credentials.
  ControlSpace<kScmMaxFd + 16> control;
  iovec data{space.data(), space.size()};
  msghdr message{.msg_iov = &data, .msg_iovlen = 1, .msg_control = control.bytes, .msg_controllen = sizeof control};
  const ssize_t count = ::recvmsg(socket, &message, flags | MSG_CMSG_CLOEXEC | (wait ? 0 : MSG_DONTWAIT));
  if (count <= 0) return {.closed = count == 0 || (errno != EAGAIN && errno != EINTR)};

  Received received{.bytes = static_cast<std::size_t>(count)};
  if ((message.msg_flags & MSG_CTRUNC) != 0) received.descriptors.emplace();
  for (cmsghdr* header = CMSG_FIRSTHDR(&message); header != nullptr; header = CMSG_NXTHDR(&message, header)) {
    if (header->cmsg_type == SCM_CREDENTIALS) std::memcpy(&received.sender, CMSG_DATA(header), sizeof(ucred::pid));
    if (header->cmsg_type != SCM_RIGHTS && header->cmsg_type != kScmPidfd) continue;
    if (!received.descriptors) received.descriptors.emplace();
    for (std::size_t at = 0; CMSG_LEN(at) < header->cmsg_len; at += sizeof(int)) {
      int descriptor = -1;
      std::memcpy(&descriptor, CMSG_DATA(header) + at, sizeof descriptor);
      received.descriptors->emplace_back(descriptor);
    }
  }
  return received;
}

Inbox::Arrival Inbox::receive(int socket, bool wait) {
  Received received = receive_some(socket, frames_.space(), wait);
  frames_.filled(received.bytes);
  // The kernel ends a read after the bytes that came with descriptors, so one read never mixes two frames' descriptors.
  if (received.descriptors) {
    batches_.push_back(std::move(*received.descriptors));
    if (batches_.size() > 2) fail_unannounced();
    if (batches_.back().size() > kMaxDescriptors) {
      fail(Code::invalid_argument, "malformed frame: it has more than ", kMaxDescriptors, " descriptors");
    }
  }
  return received.closed ? Arrival::closed : received.bytes == 0 ? Arrival::nothing : Arrival::data;
}

std::vector<Fd> Inbox::take_descriptors() {
  if (batches_.empty()) return {};
  std::vector<Fd> batch = std::move(batches_.front());
  batches_.pop_front();
  return batch;
}

std::size_t Inbox::shrink() {
  if (frames_.empty()) frames_.space();
  return frames_.capacity();
}

std::size_t Inbox::descriptors() const {
  std::size_t count = 0;
  for (const std::vector<Fd>& batch : batches_) count += batch.size();
  return count;
}

void Inbox::refuse_stray_descriptors() const {
  if (frames_.empty() && !batches_.empty()) fail_unannounced();
}

}  // namespace tensord::wire
