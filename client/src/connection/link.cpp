#include "connection/link.hpp"

#include <poll.h>
#include <sys/socket.h>

#include "base/interrupt.hpp"
#include "wire/limits.hpp"

namespace tensord::detail {

void Response::raise() const {
  const auto* failure = std::get_if<wire::Failure>(&reply.result);
  if (failure == nullptr) fail(Code::unsupported, "the daemon's reply is not one that this library knows; upgrade it");
  const bool known = failure->code >= 1 && failure->code <= static_cast<std::uint32_t>(Code::changed);
  throw Error(known ? static_cast<Code>(failure->code) : Code::system, failure->message);
}

Link::Link(Fd connected) : socket(std::move(connected)), inbox(wire::kMaxReplyBytes) {
  if (interrupt_check.load() == nullptr) return;
  // A signal may go to another thread, or come just before the read.
  const timeval slice{.tv_usec = kSleepSlice / kMicrosecond};
  ::setsockopt(socket.get(), SOL_SOCKET, SO_RCVTIMEO, &slice, sizeof slice);
}

bool Link::send(std::string_view frame, std::uint64_t id, std::span<const int> descriptors) {
  last_unanswered = id != 0 ? id : UINT64_MAX;
  return wire::send_all(socket.get(), frame, descriptors);
}

std::optional<Response> Link::next_response() {
  const std::optional<std::string_view> frame = inbox.next_frame();
  if (!frame) return std::nullopt;
  Response response{decode_reply(*frame)};
  if (!response.reply.attachments.empty()) response.descriptors = inbox.take_descriptors();
  std::uint64_t answered = response.reply.id;
  last_unanswered.compare_exchange_strong(answered, 0);
  return response;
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

wire::Welcome greet(Link& link, const wire::Hello& hello, std::span<const int> descriptors, Nanos deadline,
                    bool interruptible) {
  const wire::Request request{
      .id = UINT64_MAX, .descriptors = static_cast<std::uint32_t>(descriptors.size()), .call = hello};
  // If this fails, the read below tells why.
  wire::send_all(link.socket.get(), frame_of(request), descriptors);
  while (true) {
    if (std::optional<Response> response = link.next_response()) return response->as<wire::Welcome>();
    const Nanos left = time_until(deadline, monotonic_now());
    if (left == 0) fail(Code::unavailable, "it does not answer; is it stopped?");
    pollfd readable{.fd = link.socket.get(), .events = POLLIN};
    const timespec slice = to_timespec(std::min(left, kSleepSlice));
    if (::ppoll(&readable, 1, &slice, nullptr) <= 0 && interruptible) check_interrupt();
    if (link.inbox.receive(link.socket.get(), false) == wire::Inbox::Arrival::closed)
      fail(Code::unavailable, "it closed the connection");
  }
}

}  // namespace tensord::detail
