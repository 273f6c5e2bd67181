// Sender, PendingAnswer and AnswerStream.

#include "channel/sender_end.hpp"
#include "session/client_state.hpp"

namespace tensord {
namespace {

template <class State>
State& require_open(const std::shared_ptr<State>& state) {
  if (!state) fail(Code::closed, "the sender, the pending answer or the stream is closed or empty");
  return *state;
}

detail::Session& session_of(const std::shared_ptr<detail::SenderEnd>& end) { return require_open(end).session(); }

[[gnu::noinline]] std::uint32_t send_tensor(detail::SenderEnd& end, const Tensor& tensor) {
  detail::OutgoingMessage message(end.session(), tensor);
  return end.send(message, kNever);
}

std::shared_ptr<detail::Request> ask(const std::shared_ptr<detail::SenderEnd>& end, const Value& value,
                                     const SendOptions& options, bool wants_parts) {
  const Nanos timeout = from_seconds(options.timeout.count());
  detail::OutgoingMessage message(session_of(end), value, options);
  auto request = std::make_shared<detail::Request>(end, wants_parts);
  end->send(message, timeout, &request->answer);
  return request;
}

bool may_have_reply(const std::shared_ptr<detail::Request>& request) noexcept {
  try {
    return !request || request->end->may_be_settled(request->answer);
  } catch (const Error&) {
    return true;
  }
}

}  // namespace

bool detail::ChannelAccess::may_be_settled(const PendingAnswer& pending) noexcept {
  return may_have_reply(pending.state_);
}
bool detail::ChannelAccess::may_be_settled(const AnswerStream& stream) noexcept {
  return may_have_reply(stream.state_);
}
bool detail::ChannelAccess::has_most_requests(const Sender& sender) {
  return require_open(sender.end_).has_most_requests();
}

Sender Client::sender(std::string_view channel, const SenderOptions& options) const {
  return sender(channel, options, Retries());
}

Sender Client::sender(std::string_view channel, const SenderOptions& options, Retries retries) const {
  if (options.max_held == 0U) fail(Code::invalid_argument, "max_held must be at least 1; leave it out for no limit");
  return detail::ChannelAccess::sender(
      detail::make_end<detail::SenderEnd>(detail::ClientState::of(*this), channel, options, retries));
}

void Sender::close() noexcept {
  if (end_) end_->close();
}

// The hot paths are flattened, and what they seldom need is kept out of line.
[[gnu::flatten]] bool detail::ChannelAccess::send_at_once(const Sender& sender, const Tensor& tensor) {
  return require_open(sender.end_).send_at_once(tensor);
}

[[gnu::flatten]] std::uint32_t Sender::send(const Tensor& tensor) const {
  return detail::ChannelAccess::send_at_once(*this, tensor) ? 1 : send_tensor(*end_, tensor);
}

std::uint32_t Sender::send(const Value& value, const SendOptions& options) const {
  const Nanos timeout = from_seconds(options.timeout.count());
  const Tensor* tensor = detail::lone_tensor(value, options);
  if (tensor != nullptr && detail::ChannelAccess::send_at_once(*this, *tensor)) return 1;
  detail::OutgoingMessage message(session_of(end_), value, options);
  return end_->send(message, timeout);
}

PendingAnswer Sender::begin_request(const Value& value, const SendOptions& options) const {
  return detail::ChannelAccess::pending(ask(end_, value, options, false));
}

AnswerStream Sender::stream(const Value& value, const SendOptions& options) const {
  require_open(end_).require_streams();
  return detail::ChannelAccess::stream(ask(end_, value, options, true));
}

Message Sender::request(const Value& value, const SendOptions& options) const {
  const Nanos start = monotonic_now();
  const PendingAnswer pending = begin_request(value, options);
  return pending.wait(options.timeout - Seconds(to_seconds(monotonic_now() - start)));
}

int Sender::fd() const { return require_open(end_).descriptor(); }
void Sender::clear_fd() const { require_open(end_).clear(); }

Message PendingAnswer::try_wait(Seconds timeout) const {
  return require_open(state_).end->await(state_->answer, from_seconds(timeout.count()));
}

Message PendingAnswer::wait(Seconds timeout) const {
  Message answer = try_wait(timeout);
  if (!answer) state_->end->fail_no_answer_yet();
  return answer;
}

Message AnswerStream::try_next(Seconds timeout) const {
  return require_open(state_).end->await(state_->answer, from_seconds(timeout.count()));
}

Message AnswerStream::next(Seconds timeout) const {
  Message part = try_next(timeout);
  if (!part && !ended()) state_->end->fail_no_answer_yet();
  return part;
}

bool AnswerStream::ended() const { return !require_open(state_).end->is_open(state_->answer); }

}  // namespace tensord
