// Receiver and Message.

#include "channel/question.hpp"
#include "session/client_state.hpp"

namespace tensord {

using detail::ChannelAccess;

namespace {

detail::ReceiverEnd& require_open(const std::shared_ptr<detail::ReceiverEnd>& end) {
  if (!end) fail(Code::closed, "the receiver is empty; make one with Client::receiver()");
  return *end;
}

detail::Question& require_request(const Message& message, const std::shared_ptr<detail::Question>& question) {
  if (!message) fail(Code::closed, "the message is closed or empty");
  if (!question)
    fail(Code::invalid_argument, "the message is no request, so nobody waits for a reply; use request() to send it");
  return *question;
}

}  // namespace

Receiver Client::receiver(std::string_view channel, const ReceiverOptions& options) const {
  return receiver(channel, options, Group());
}

Receiver Client::receiver(std::string_view channel, const ReceiverOptions& options, const Group& group) const {
  return detail::ChannelAccess::receiver(
      detail::make_end<detail::ReceiverEnd>(detail::ClientState::of(*this), channel, options, group));
}

void Receiver::close() noexcept {
  if (end_) end_->close();
}

[[gnu::flatten]] bool detail::ChannelAccess::receive_at_once(const Receiver& receiver, Message& message) {
  return require_open(receiver.end_).receive_at_once(message);
}

void detail::ChannelAccess::receive(const Receiver& receiver, Message& message, Nanos timeout, bool must_come) {
  require_open(receiver.end_).receive(message, timeout);
  if (must_come && !message) receiver.end_->fail_nothing_came();
}

Message Receiver::try_recv(Seconds timeout) const {
  Message message;
  const Nanos limit = from_seconds(timeout.count());
  if (!ChannelAccess::receive_at_once(*this, message)) ChannelAccess::receive(*this, message, limit, false);
  return message;
}

[[gnu::flatten]] Message Receiver::recv(Seconds timeout) const {
  Message message;
  const Nanos limit = timeout == kForever ? kNever : from_seconds(timeout.count());
  if (!ChannelAccess::receive_at_once(*this, message)) ChannelAccess::receive(*this, message, limit, true);
  return message;
}

Message detail::ChannelAccess::add_to_batch(const Receiver& receiver, Nanos timeout) {
  Message message;
  require_open(receiver.end_).receive(message, timeout, true);
  return message;
}

void detail::ChannelAccess::fill_batch(const Receiver& receiver, std::vector<Message>& batch, std::size_t max_size,
                                       Seconds max_wait, Seconds timeout) {
  if (max_size == 0) fail(Code::invalid_argument, "max_size must be at least 1");
  const Nanos wait = from_seconds(max_wait.count());
  if (batch.empty()) batch.push_back(receiver.recv(timeout));
  try {
    for (const Nanos deadline = later_by(monotonic_now(), wait); batch.size() < max_size;) {
      Message next = add_to_batch(receiver, deadline == kNever ? kNever : time_until(deadline, monotonic_now()));
      if (!next) return;
      batch.push_back(std::move(next));
    }
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch)
    // The batch so far must not be lost. The next call meets the error too, or it has counted as a drop.
  }
}

std::vector<Message> Receiver::recv_batch(std::size_t max_size, Seconds max_wait, Seconds timeout) const {
  std::vector<Message> batch;
  detail::ChannelAccess::fill_batch(*this, batch, max_size, max_wait, timeout);
  return batch;
}

std::uint64_t Receiver::dropped() const { return require_open(end_).dropped(); }
int Receiver::fd() const { return require_open(end_).descriptor(); }

bool Message::reply(const Value& value, const SendOptions& options) const {
  return require_request(*this, question_).reply(value, options);
}

bool Message::reply(const Value& value, const SendOptions& options, More more) const {
  return require_request(*this, question_).reply_part(value, options, from_seconds(more.timeout.count()));
}

bool Message::end() const { return require_request(*this, question_).end(); }
bool Message::fail(std::string_view text) const { return require_request(*this, question_).fail(text); }
bool Message::cancelled() const { return question_ && question_->cancelled(); }

}  // namespace tensord
