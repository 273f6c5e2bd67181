#include "connection/daemon_socket.hpp"

#include <sys/socket.h>

#include <tuple>

#include "base/interrupt.hpp"
#include "base/scheduler.hpp"
#include "wire/limits.hpp"

namespace tensord::detail {

Error Response::error() const {
  const auto* failure = std::get_if<wire::Failure>(&reply.result);
  if (failure == nullptr)
    return {Code::unsupported, "the daemon's reply is not one that this library knows; upgrade it"};
  const bool known = failure->code >= 1 && failure->code <= static_cast<std::uint32_t>(Code::changed);
  return {known ? static_cast<Code>(failure->code) : Code::system, failure->message};
}

DaemonSocket::DaemonSocket(Fd connected) : fd_(std::move(connected)), inbox_(wire::kMaxReplyBytes) {
  const timeval slice{.tv_usec = kSleepSlice / kMicrosecond};
  ::setsockopt(fd_.number(), SOL_SOCKET, SO_RCVTIMEO, &slice, sizeof slice);
}

bool DaemonSocket::try_send(std::string_view frame, std::uint64_t id, std::span<const int> descriptors) {
  // Before a one-way request on the socket, the daemon handles what is on the lifeline.
  if (std::exchange(barrier_owed_, false)) send(frame_of({.call = wire::Release{}}));
  if (!flush()) return false;
  const ssize_t sent = wire::send_some(fd(), frame, descriptors, false);
  if (sent < 0 && errno == EAGAIN) return false;
  last_unanswered_ = id != 0 ? id : UINT64_MAX;
  if (sent < 0) {
    shut_down();
  } else {
    unsent_ = frame.substr(sent);
  }
  return true;
}

void DaemonSocket::send(std::string_view frame, std::uint64_t id) {
  last_unanswered_ = id != 0 ? id : UINT64_MAX;
  unsent_ += frame;
  flush();
}

bool DaemonSocket::flush() {
  if (unsent_.empty()) return true;
  const ssize_t sent = wire::send_some(fd(), std::string_view(unsent_).substr(sent_of_unsent_), {}, false);
  if (sent < 0 && errno == EAGAIN) return false;
  if (sent < 0) {
    shut_down();
  } else if ((sent_of_unsent_ += sent) < unsent_.size()) {
    return false;
  }
  std::string().swap(unsent_);
  sent_of_unsent_ = 0;
  return true;
}

DaemonSocket::Arrival DaemonSocket::receive(bool wait, std::vector<Response>& responses) {
  const Arrival arrival = inbox_.receive(fd(), wait);
  while (const std::optional<std::string_view> frame = inbox_.next_frame()) {
    Response& response = responses.emplace_back(Response{decode_reply(*frame)});
    if (!response.reply.attachments.empty()) response.descriptors = inbox_.take_descriptors();
  }
  return arrival;
}

bool DaemonSocket::poll(short events, Nanos duration) const {
  pollfd watched{.fd = fd(), .events = events};
  const timespec limit = to_timespec(duration);
  return watched.fd < 0 || ::ppoll(&watched, 1, &limit, nullptr) > 0;
}

void DaemonSocket::shut_down() {
  ::shutdown(fd(), SHUT_RDWR);
  // It keeps the next call out of the mailbox, where that would never find the socket broken.
  last_unanswered_ = UINT64_MAX;
}

std::string frame_of(const wire::Request& request) {
  std::string frame;
  frame.reserve(128);
  wire::append_frame(request, frame);
  return frame;
}

wire::Reply decode_reply(std::string_view bytes) {
  wire::Reply reply;
  if (!wire::decode(bytes, reply)) fail(Code::unavailable, "the socket's reply is not tensord's");
  return reply;
}

std::string hello_frame(const std::string& secret, bool resume, std::size_t descriptors) {
  return frame_of(
      {.id = UINT64_MAX,
       .descriptors = static_cast<std::uint32_t>(descriptors),
       .call = wire::Hello{wire::kVersion, {wire::kFeatures.begin(), wire::kFeatures.end()}, secret, resume}});
}

wire::Welcome greet(DaemonSocket& socket, const std::string& secret, std::span<const int> descriptors, Nanos deadline) {
  // A new socket has room, and if it is broken, the read below tells why.
  std::ignore = socket.try_send(hello_frame(secret, false, descriptors.size()), 0, descriptors);
  for (std::vector<Response> responses;;) {
    const Nanos left = time_until(deadline, monotonic_now());
    await_descriptor(socket.fd(), POLLIN, left);
    const DaemonSocket::Arrival arrival = socket.receive(false, responses);
    if (!responses.empty()) return std::move(responses.front().as<wire::Welcome>());
    if (arrival == DaemonSocket::Arrival::closed) fail(Code::unavailable, "it closed the connection");
    if (left == 0) fail(Code::unavailable, "it does not answer; is it stopped?");
  }
}

}  // namespace tensord::detail
