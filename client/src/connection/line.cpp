#include "connection/line.hpp"

#include <algorithm>

#include "base/interrupt.hpp"

namespace tensord::detail {

Line::Line(const Address& address, LineStatus& status, Parts parts)
    : address_(address),
      status_(status),
      lifeline_(std::move(parts.lifeline)),
      presence_(std::move(parts.presence)),
      socket_(std::move(parts.socket)),
      features_(std::move(parts.features)),
      gone_(socket_ == nullptr) {
  status_.lost = gone_;
}

bool Line::has_feature(std::string_view name) const { return std::ranges::find(features_, name) != features_.end(); }

Nanos Line::redial(Nanos now) {
  if (now < next_dial_) return next_dial_;
  dial_pause_ = std::clamp(dial_pause_ + dial_pause_ / 4, 2 * kMillisecond, kSleepSlice);
  next_dial_ = now + dial_pause_;
  look_at_lifeline();
  if (gone_) return now;
  if (Fd connected = wire::connect_at_once(address_.path)) {
    socket_ = std::make_shared<DaemonSocket>(std::move(connected));
    socket_->greeting = true;
    socket_->send(hello_frame(address_.secret, true));
    socket_->put_lifeline_first();
  } else if (lost() && wire::nobody_listens(errno)) {
    // Without a lifeline, nothing else would tell.
    gone_ = true;
  }
  return next_dial_;
}

void Line::welcome(wire::Welcome welcome) {
  socket_->greeting = false;
  dial_pause_ = 0;
  features_ = std::move(welcome.features);
  resumed_pools_ = std::move(welcome.pools);
  status_.resumed = true;
}

// Other threads may be using it, so its descriptor is closed only when those are done.
void Line::drop_socket() {
  if (socket_) std::exchange(socket_, nullptr)->shut_down();
}

std::optional<std::vector<wire::Pool>> Line::take_resumption() {
  if (!status_.resumed.exchange(false)) return std::nullopt;
  return std::move(resumed_pools_);
}

bool Line::notify(wire::Call request) noexcept {
  look_at_lifeline();
  if (gone_) return false;
  if (lost()) {
    DaemonSocket* socket = socket_for_one_way();
    // Of the one-way requests, only a Leave has a reply on a socket, and then needs an id. Nobody waits for this one.
    if (socket != nullptr) socket->send(frame_of({.id = UINT64_MAX - 1, .call = std::move(request)}));
    return socket != nullptr;
  }
  // On the lifeline, a Cancel may overtake its request, so it follows it too.
  if (socket_ && std::holds_alternative<wire::Cancel>(request)) socket_->send(frame_of({.call = request}));
  lifeline_.add(std::move(request));
  if (socket_) socket_->put_lifeline_first();
  return true;
}

bool Line::send_fork(const wire::Fork& fork, std::span<const int> descriptors) noexcept {
  look_at_lifeline();
  if (gone_) return false;
  if (lost()) {
    DaemonSocket* socket = socket_for_one_way();
    const wire::Request request{.descriptors = static_cast<std::uint32_t>(descriptors.size()), .call = fork};
    return socket != nullptr && socket->try_send(frame_of(request), 0, descriptors);
  }
  if (socket_) socket_->put_lifeline_first();
  return lifeline_.send_fork(fork, descriptors);
}

DaemonSocket* Line::socket_for_one_way() noexcept {
  try {
    if (socket_ && !socket_->is_connected()) drop_socket();
    next_dial_ = 0;
    if (!socket_) redial(monotonic_now());
  } catch (const Error&) {
    return nullptr;
  }
  return socket_.get();
}

void Line::flush() noexcept {
  if (lifeline_.has_backlog()) lifeline_.send_backlog();
  if (socket_) socket_->flush();
}

void Line::look_at_lifeline() {
  const Lifeline::State state = lost() ? Lifeline::State::taken_away : lifeline_.state();
  if (state == Lifeline::State::daemon_gone) gone_ = true;
  if (state != Lifeline::State::holds) status_.lost = true;
}

void Line::cut() noexcept {
  // First, or the daemon would have to look for it again.
  presence_ = {};
  lifeline_.cut();
  drop_socket();
  gone_ = true;
}

MappedFile Line::abandon() noexcept {
  lifeline_.close();
  if (socket_) std::exchange(socket_, nullptr)->close();
  forgotten_by_daemon();
  return std::move(presence_);
}

}  // namespace tensord::detail
