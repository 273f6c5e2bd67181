#include "connection/connection.hpp"

#include <poll.h>

#include <algorithm>
#include <cassert>

#include "base/text.hpp"
#include "connection/background.hpp"
#include "connection/quick_mutex.hpp"
#include "connection/time_limit.hpp"
#include "shared/ledger.hpp"
#include "wire/limits.hpp"
#include "wire/request_traits.hpp"

namespace tensord::detail {
namespace {

// Nothing wakes the call that sleeps on the socket when the client is closed while the daemon is silent.
constexpr Nanos kLongestSleepOnSocket = kSecond;

// Null for a call that never waits.
std::uint64_t* timeout_of(wire::Call& call) {
  const auto find = [](auto& message) -> std::uint64_t* {
    if constexpr (requires { message.timeout; }) return message.timeout != 0 ? &message.timeout : nullptr;
    return nullptr;
  };
  return std::visit(find, call);
}

}  // namespace

Connection::Connection(Address address, Line::Parts parts, const MappedFile& ledger)
    : mailbox_(shared::Ledger(ledger.data()).header().mailbox),
      line_(std::move(address), std::move(parts)),
      socket_spinner_(line_.address().spin),
      mailbox_spinner_(line_.address().spin) {}

Response Connection::call(wire::Call call, std::span<const int> descriptors) {
  assert(descriptors.empty() || carries_descriptors(call));
  Guard lock(mutex_);
  // It may have begun just before the client was closed.
  if (calls_aborted_ && std::holds_alternative<wire::Get>(call)) fail(Code::closed, "the client was closed");
  PendingCall& pending = calls_.add(
      {++last_id_, std::exchange(received_, {}), static_cast<std::uint32_t>(descriptors.size()), std::move(call)});
  const AtExit end([&] { end_call(pending); });
  std::uint64_t* const timeout = timeout_of(pending.request.call);
  const TimeLimit unless_the_call_has_one(timeout != nullptr ? *timeout : 0);
  CallClock clock(timeout != nullptr ? *timeout : 0);
  bool told_to_expire = false;

  for (std::string frame; !pending.response;) {
    require_open(pending);
    const bool was_sent = is_sent(pending);
    if (!was_sent && frame.empty()) {
      // A wait outlasts any number of restarts.
      if (pending.sent_on) clock.count_attempt(monotonic_now(), timeout == nullptr || pending.sent_on->refused);
      if (pending.sent_on && timeout != nullptr) *timeout = clock.timeout_left(monotonic_now());
      const Unlocked unlocked(lock);
      frame = frame_of(pending.request);
      continue;
    }
    const bool just_sent = !was_sent && send(lock, pending, frame, descriptors);
    if (pending.response) break;
    if (just_sent) frame.clear();
    require_open(pending);
    await(lock, pending, watch_clock(pending, clock, told_to_expire), just_sent);
  }
  received_.push_back(pending.request.id);
  return std::move(*pending.response);
}

void Connection::require_open(const PendingCall& pending) const {
  if (pending.failure) throw Error(*pending.failure);
  // A greenlet that was in a call goes on in the child too.
  if (left_behind_) fail(Code::closed, "the call stayed with the parent of a fork; make it again");
  if (hung_up_) fail(Code::closed, "the client was closed");
  if (const std::atomic<bool>* closed = call_context().closed; closed != nullptr && *closed)
    fail(Code::closed, "it was closed during the call");
  if (!line_.gone()) return;
  if (!refusal_.empty()) fail(Code::out_of_memory, "the daemon has refused this process: ", refusal_);
  fail(Code::unavailable, "the daemon at ", quote(address().path), " has gone, and all that it held with it");
}

// Returns false if something is in the way.
bool Connection::send(Guard& lock, PendingCall& pending, const std::string& frame, std::span<const int> descriptors) {
  if (!line_.socket()) line_.redial(monotonic_now());
  if (line_.has_unsent()) line_.flush();
  const std::shared_ptr<DaemonSocket>& socket = line_.socket();
  if (!socket || socket->greeting || line_.has_backlog()) return false;
  const bool posted = descriptors.empty() && !posting_ && socket->settled() &&
                      mailbox_.post(std::string_view(frame).substr(wire::kHeaderBytes));
  if (!posted && !socket->try_send(frame, pending.request.id, descriptors)) return false;
  pending.sent_on = socket;
  pending.doubts_before = doubts_;
  if (posted) collect_posted(lock, pending);
  return true;
}

// If the reply is not there soon, it comes on the socket.
void Connection::collect_posted(Guard& lock, PendingCall& pending) {
  std::optional<Response> response;
  {
    posting_ = true;
    const AtExit done([this] { posting_ = false; });
    const Unlocked unlocked(lock);
    mailbox_spinner_.poll([this] { return soon([this] { return !mailbox_.is_posted(); }); });
    shared::Mailbox::Copy copy;
    if (const auto reply = mailbox_.collect(copy)) response.emplace(Response{decode_reply(*reply)});
  }
  if (!response) return;
  silence_.end();
  answer(pending, std::move(*response));
}

// Returns when to look again.
Nanos Connection::watch_clock(PendingCall& pending, CallClock& clock, bool& told_to_expire) {
  const Nanos now = monotonic_now();
  const std::shared_ptr<DaemonSocket>& socket = line_.socket();
  clock.note_socket(socket != nullptr, now, address().path);
  std::optional<Nanos> until = clock.look(silence_, now);
  if (!until) {
    fail(Code::unavailable, "the daemon at ", quote(address().path),
         " does not answer; it may be stopped or stuck, which its log and tensorctl doctor can tell");
  }
  if (silence_.has_asked() && socket && !socket->greeting && !std::exchange(socket->probed, true)) {
    ++last_id_;
    socket->send(frame_of({.id = last_id_, .call = wire::GetStatus{}}), last_id_);
  }
  if (!told_to_expire && now < clock.time_to_expire()) {
    until = std::min(*until, clock.time_to_expire());
  } else if (!told_to_expire && is_sent(pending) && line_.has_feature(wire::kExpire)) {
    socket->send(frame_of({.call = wire::Expire{pending.request.id}}));
    told_to_expire = true;
  }
  return call_context().closed != nullptr ? std::min(*until, now + kLongestSleepOnSocket) : *until;
}

// One step: it reads, or sleeps until something may have changed.
void Connection::await(Guard& lock, PendingCall& pending, Nanos until, bool just_sent) {
  const std::shared_ptr<DaemonSocket> socket = line_.socket();
  if (!socket) {
    const Nanos next = line_.redial(monotonic_now());
    if (line_.socket()) return;
    const Unlocked unlocked(lock);
    return nap(time_until(next, monotonic_now()));
  }
  const bool must_send = !socket->greeting && (pending.sent_on != socket || socket->has_unsent());
  // A task never sleeps as the reader, since its thread may have other things to do when a reply comes.
  const bool is_task = usable_scheduler() != nullptr;
  const bool sleeps_reading = !reading_ && !must_send && !is_task;
  const bool has_read = !reading_ && read(lock, socket, sleeps_reading ? until : 0, just_sent);

  if (!has_read && must_send) {
    hand_over();
    const int fd = line_.has_backlog() ? -1 : socket->fd();
    {
      const Unlocked unlocked(lock);
      await_descriptor(fd, POLLOUT, fd < 0 ? kMillisecond : 5 * kMillisecond);
    }
    return line_.flush();
  }
  if (!has_read && is_task) {
    hand_over();
    pending.wakeup.sleep(lock, std::min(until, monotonic_now() + kLongestSleepOnSocket), socket->fd());
  } else if (!has_read && !sleeps_reading) {
    calls_.follow(lock, pending, until);
  }
  if (pending.response || !is_interruptible()) return;
  hand_over();
  const Unlocked unlocked(lock);
  check_interrupt();
}

// Returns whether anything has come, or the socket has ended.
bool Connection::read(Guard& lock, const std::shared_ptr<DaemonSocket>& socket, Nanos until, bool just_sent) {
  std::vector<Response> responses;
  DaemonSocket::Arrival arrival = DaemonSocket::Arrival::nothing;
  const auto receive = [&](bool wait) {
    return (arrival = socket->receive(wait, responses)) != DaemonSocket::Arrival::nothing;
  };
  try {
    reading_ = true;
    const AtExit done([this] { reading_ = false; });
    const Unlocked unlocked(lock);
    if (!just_sent && until != 0) {
      socket->await_reply(
          std::min(time_until(until, monotonic_now()), is_interruptible() ? kSleepSlice : kLongestSleepOnSocket));
    }
    if (!just_sent || !socket_spinner_.poll([&] { return receive(false); })) receive(just_sent && until != 0);
  } catch (const Error&) {
    arrival = DaemonSocket::Arrival::closed;
  }
  for (Response& response : responses) deliver(*socket, std::move(response));
  if (arrival == DaemonSocket::Arrival::closed && socket == line_.socket()) line_.drop_socket();
  if (socket != line_.socket()) calls_.wake_all();
  return arrival != DaemonSocket::Arrival::nothing;
}

void Connection::deliver(DaemonSocket& socket, Response response) {
  wire::Reply& reply = response.reply;
  if (auto* welcome = std::get_if<wire::Welcome>(&reply.result)) {
    if (&socket == line_.socket().get()) line_.welcome(std::move(*welcome));
    refusal_.clear();
    return calls_.wake_all();
  }
  if (socket.greeting && response.failed_with(Code::not_found)) return line_.forgotten_by_daemon();
  if (socket.greeting && !response.failed_with(Code::unavailable)) return calls_.fail_all(response.error());
  if (reply.id == 0) {
    socket.refused = true;
    if (response.failed_with(Code::out_of_memory)) refusal_ = response.error().what();
    return;
  }
  socket.note_reply(reply.id);
  socket.probed = false;
  silence_.end();
  if (PendingCall* pending = calls_.find(reply.id); pending != nullptr && !pending->response) {
    answer(*pending, std::move(response));
    return pending->wakeup.wake();
  }
  retired_.insert(retired_.end(), reply.retired.begin(), reply.retired.end());
}

void Connection::answer(PendingCall& pending, Response response) {
  // Requests start in order, so those that were given up before this one have had their effect.
  if (pending.doubts_before == doubts_) in_doubt_.store(false, std::memory_order_release);
  response.reply.retired.insert(response.reply.retired.end(), retired_.begin(), retired_.end());
  retired_.clear();
  pending.response = std::move(response);
}

void Connection::end_call(PendingCall& pending) noexcept {
  // It may have been interrupted just as its reply came.
  const bool returned = !received_.empty() && received_.back() == pending.request.id;
  if (!returned && pending.sent_on) {
    if (shares_buffers(pending.request.call)) {
      ++doubts_;
      in_doubt_ = true;
    }
    line_.notify(wire::Cancel{pending.request.id});
  }
  calls_.remove(pending);
  hand_over();
  finish_sending_later();
}

void Connection::hand_over() noexcept {
  if (!reading_ && !left_behind_) calls_.wake_a_follower();
}

void Connection::finish_sending_later() noexcept {
  if (!line_.has_unsent() || sends_in_background_) return;
  sends_in_background_ = finish_in_background([self = shared_from_this()] {
    const std::lock_guard lock(self->mutex_);
    self->line_.flush();
    self->sends_in_background_ = self->line_.has_unsent();
    return !self->sends_in_background_;
  });
}

bool Connection::notify(wire::Call request) noexcept {
  const std::lock_guard lock(mutex_);
  const bool sent = line_.notify(std::move(request));
  finish_sending_later();
  return sent;
}

bool Connection::send_fork(const wire::Fork& fork, std::span<const int> descriptors) noexcept {
  const std::lock_guard lock(mutex_);
  return line_.send_fork(fork, descriptors);
}

void Connection::signal_release() noexcept {
  const std::lock_guard lock(mutex_);
  line_.signal_release();
  finish_sending_later();
}

// No daemon stops and starts again in less time than that.
bool Connection::found_lost() {
  if (const Nanos now = monotonic_now();
      !lost() && now > lifeline_seen_.load(std::memory_order_relaxed) + kMillisecond) {
    std::ignore = found_gone();
    lifeline_seen_.store(now, std::memory_order_relaxed);
  }
  return lost();
}

bool Connection::found_gone() {
  const std::lock_guard lock(mutex_);
  line_.look_at_lifeline();
  return line_.gone();
}

bool Connection::is_silent_for(Nanos duration) const {
  const std::lock_guard lock(mutex_);
  return later_by(silence_.asked(), duration) <= monotonic_now() && !(line_.socket() && line_.socket()->has_reply());
}

std::optional<std::vector<wire::Pool>> Connection::take_resumption() {
  const std::lock_guard lock(mutex_);
  return line_.take_resumption();
}

std::vector<std::string> Connection::features() const {
  const std::lock_guard lock(mutex_);
  return line_.features();
}

void Connection::break_socket() noexcept {
  const std::lock_guard lock(mutex_);
  line_.drop_socket();
  calls_.wake_all();
}

void Connection::abort_calls() noexcept {
  const std::lock_guard lock(mutex_);
  calls_aborted_ = true;
  calls_.fail_all(Error(Code::closed, "the client was closed"));
  if (!reading_ || !line_.socket()) return;
  // The reply, which nobody waits for, wakes the thread that is reading.
  ++last_id_;
  line_.socket()->send(frame_of({.id = last_id_, .call = wire::GetStatus{}}), last_id_);
}

void Connection::hang_up() noexcept {
  const std::lock_guard lock(mutex_);
  hung_up_ = true;
  line_.cut();
  calls_.wake_all();
}

MappedFile Connection::abandon_in_child() noexcept {
  MappedFile presence = line_.abandon();
  left_behind_ = true;
  mutex_.unlock();
  return presence;
}

}  // namespace tensord::detail
