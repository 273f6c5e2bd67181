#include "connection/connection.hpp"

#include <poll.h>

#include <algorithm>
#include <cassert>

#include "base/text.hpp"
#include "connection/time_limit.hpp"
#include "shared/ledger.hpp"
#include "threads/background.hpp"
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

// Tensors and channel ends make the others too, and outlive the client.
bool is_clients_own(const wire::Call& call) {
  const auto is_any_of = [&]<class... Kinds>() { return (std::holds_alternative<Kinds>(call) || ...); };
  using namespace wire;
  return is_any_of.operator()<Get, GetMany, Put, PutMany, wire::Persist, Remove, RemoveMany, ContainsMany, Claim, Trim,
                              ListNames, ListClients, ListChannels, GetMetrics, wire::Watch, ListHolds>();
}

}  // namespace

Connection::Connection(Address address, Line::Parts parts, const MappedFile& ledger)
    : address_(std::move(address)),
      line_(std::in_place, address_, status_, std::move(parts)),
      calls_(std::in_place, in_doubt_),
      mailbox_(shared::Ledger(ledger.data()).header().mailbox, address_.spin),
      socket_spinner_(address_.spin) {}

Response Connection::call(wire::Call call, std::span<const int> descriptors) {
  assert(descriptors.empty() || carries_descriptors(call));
  ConnectionLock lock(mutex_);
  // It may have begun just before the client was closed. But a client that has replaced this session still puts its
  // tensors through it.
  const bool is_put = std::holds_alternative<wire::Put>(call) || std::holds_alternative<wire::PutMany>(call);
  if (state_(lock).calls_aborted && is_clients_own(call) && !is_put) fail(Code::closed, "the client was closed");
  PendingCall& pending = calls_(lock).add(std::move(call), descriptors.size());
  const AtExit end([&] { end_call(lock, pending); });
  std::uint64_t* const timeout = timeout_of(pending.request.call);
  pending.ends_with_client = timeout != nullptr || is_clients_own(pending.request.call);
  const TimeLimit unless_the_call_has_one(timeout != nullptr ? *timeout : 0);
  CallClock clock(timeout != nullptr ? *timeout : 0);
  bool told_to_expire = false;

  for (std::string frame; !pending.response;) {
    require_open(lock, pending);
    const bool was_sent = is_sent(lock, pending);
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
    require_open(lock, pending);
    await(lock, pending, watch_clock(lock, pending, clock, told_to_expire), just_sent);
  }
  return calls_(lock).take_response(pending);
}

void Connection::require_open(ConnectionLocked lock, const PendingCall& pending) const {
  if (pending.failure) throw Error(*pending.failure);
  // A greenlet that was in a call goes on in the child too.
  if (state_(lock).left_behind) fail(Code::closed, "the call stayed with the parent of a fork; make it again");
  if (state_(lock).hung_up) fail(Code::closed, "the client was closed");
  if (const std::atomic<bool>* closed = call_context().closed; closed != nullptr && *closed)
    fail(Code::closed, "it was closed during the call");
  if (!line_(lock).gone()) return;
  if (!state_(lock).refusal.empty())
    fail(Code::out_of_memory, "the daemon has refused this process: ", state_(lock).refusal);
  fail(Code::unavailable, "the daemon at ", quote(address().path), " has gone, and all that it held with it");
}

// Returns false if something is in the way.
bool Connection::send(ConnectionLock& lock, PendingCall& pending, const std::string& frame,
                      std::span<const int> descriptors) {
  if (!line_(lock).socket()) line_(lock).redial(monotonic_now());
  if (line_(lock).has_unsent()) line_(lock).flush();
  const std::shared_ptr<DaemonSocket>& socket = line_(lock).socket();
  if (!socket || socket->greeting || line_(lock).has_backlog()) return false;
  const bool posted = descriptors.empty() && socket->settled() && mailbox_.try_post(lock, frame);
  if (!posted && !socket->try_send(frame, pending.request.id, descriptors)) return false;
  calls_(lock).note_sent(pending, socket);
  if (!posted) return true;
  if (std::optional<Response> response = mailbox_.collect(lock)) {
    state_(lock).silence.end();
    calls_(lock).answer(pending, std::move(*response));
  }
  return true;
}

// Nobody waits for the reply. It only shows that the daemon is at work, and wakes the thread that is reading.
void Connection::ask_for_status(ConnectionLocked lock) {
  const std::uint64_t id = calls_(lock).next_id();
  line_(lock).socket()->send(frame_of({.id = id, .call = wire::GetStatus{}}), id);
}

// Returns when to look again.
Nanos Connection::watch_clock(ConnectionLocked lock, PendingCall& pending, CallClock& clock, bool& told_to_expire) {
  const Nanos now = monotonic_now();
  const std::shared_ptr<DaemonSocket>& socket = line_(lock).socket();
  clock.note_socket(socket != nullptr, now, address().path);
  std::optional<Nanos> until = clock.look(state_(lock).silence, now);
  if (!until) {
    fail(Code::unavailable, "the daemon at ", quote(address().path),
         " does not answer; it may be stopped or stuck, which its log and tensorctl doctor can tell");
  }
  if (state_(lock).silence.has_asked() && socket && !socket->greeting && !std::exchange(socket->probed, true))
    ask_for_status(lock);
  if (!told_to_expire && now < clock.time_to_expire()) {
    until = std::min(*until, clock.time_to_expire());
  } else if (!told_to_expire && is_sent(lock, pending) && line_(lock).has_feature(wire::kExpire)) {
    socket->send(frame_of({.call = wire::Expire{pending.request.id}}));
    told_to_expire = true;
  }
  return call_context().closed != nullptr ? std::min(*until, now + kLongestSleepOnSocket) : *until;
}

// One step: it reads, or sleeps until something may have changed.
void Connection::await(ConnectionLock& lock, PendingCall& pending, Nanos until, bool just_sent) {
  const std::shared_ptr<DaemonSocket> socket = line_(lock).socket();
  if (!socket) {
    const Nanos next = line_(lock).redial(monotonic_now());
    if (line_(lock).socket()) return;
    const Unlocked unlocked(lock);
    return nap(time_until(next, monotonic_now()));
  }
  const bool must_send = !socket->greeting && (pending.sent_on != socket || socket->has_unsent());
  // A task never sleeps as the reader, since its thread may have other things to do when a reply comes.
  const bool is_task = usable_scheduler() != nullptr;
  const bool sleeps_reading = !state_(lock).reading && !must_send && !is_task;
  const bool has_read = !state_(lock).reading && read(lock, socket, sleeps_reading ? until : 0, just_sent);

  if (!has_read && must_send) {
    hand_over(lock);
    const int fd = line_(lock).has_backlog() ? -1 : socket->fd();
    {
      const Unlocked unlocked(lock);
      await_descriptor(fd, POLLOUT, fd < 0 ? kMillisecond : 5 * kMillisecond);
    }
    return line_(lock).flush();
  }
  if (!has_read && is_task) {
    hand_over(lock);
    pending.wakeup.sleep(lock, std::min(until, monotonic_now() + kLongestSleepOnSocket), socket->fd());
  } else if (!has_read && !sleeps_reading) {
    calls_(lock).follow(lock, pending, until);
  }
  if (pending.response || !is_interruptible()) return;
  hand_over(lock);
  const Unlocked unlocked(lock);
  check_interrupt();
}

// Returns whether anything has come, or the socket has ended.
bool Connection::read(ConnectionLock& lock, const std::shared_ptr<DaemonSocket>& socket, Nanos until, bool just_sent) {
  std::vector<Response> responses;
  DaemonSocket::Arrival arrival = DaemonSocket::Arrival::nothing;
  const auto receive = [&](bool wait) {
    return (arrival = socket->receive(wait, responses)) != DaemonSocket::Arrival::nothing;
  };
  try {
    state_(lock).reading = true;
    const AtExit done([&] { state_(lock).reading = false; });
    const Unlocked unlocked(lock);
    if (!just_sent && until != 0) {
      socket->await_reply(
          std::min(time_until(until, monotonic_now()), is_interruptible() ? kSleepSlice : kLongestSleepOnSocket));
    }
    if (!just_sent || !socket_spinner_.poll([&] { return receive(false); })) receive(just_sent && until != 0);
  } catch (const Error&) {
    arrival = DaemonSocket::Arrival::closed;
  }
  for (Response& response : responses) deliver(lock, *socket, std::move(response));
  if (arrival == DaemonSocket::Arrival::closed && socket == line_(lock).socket()) line_(lock).drop_socket();
  if (socket != line_(lock).socket()) calls_(lock).wake_all();
  return arrival != DaemonSocket::Arrival::nothing;
}

void Connection::deliver(ConnectionLocked lock, DaemonSocket& socket, Response response) {
  wire::Reply& reply = response.reply;
  if (auto* welcome = std::get_if<wire::Welcome>(&reply.result)) {
    if (&socket == line_(lock).socket().get()) line_(lock).welcome(std::move(*welcome));
    state_(lock).refusal.clear();
    return calls_(lock).wake_all();
  }
  if (socket.greeting && response.failed_with(Code::not_found)) return line_(lock).forgotten_by_daemon();
  if (socket.greeting && !response.failed_with(Code::unavailable)) return calls_(lock).fail_all(response.error());
  if (reply.id == 0) {
    socket.refused = true;
    if (response.failed_with(Code::out_of_memory)) state_(lock).refusal = response.error().what();
    return;
  }
  socket.note_reply(reply.id);
  socket.probed = false;
  state_(lock).silence.end();
  calls_(lock).deliver(std::move(response));
}

void Connection::end_call(ConnectionLocked lock, PendingCall& pending) noexcept {
  if (const std::optional<std::uint64_t> given_up = calls_(lock).remove(pending))
    line_(lock).notify(wire::Cancel{*given_up});
  hand_over(lock);
  finish_sending_later(lock);
}

void Connection::hand_over(ConnectionLocked lock) noexcept {
  if (!state_(lock).reading && !state_(lock).left_behind) calls_(lock).wake_a_follower();
}

void Connection::finish_sending_later(ConnectionLocked lock) noexcept {
  if (!line_(lock).has_unsent() || state_(lock).sends_in_background) return;
  state_(lock).sends_in_background = finish_in_background([self = shared_from_this()] {
    const std::lock_guard later(self->mutex_);
    Line& line = self->line_(later);
    line.flush();
    self->state_(later).sends_in_background = line.has_unsent();
    return !line.has_unsent();
  });
}

bool Connection::notify(wire::Call request) noexcept {
  const std::lock_guard lock(mutex_);
  const bool sent = line_(lock).notify(std::move(request));
  finish_sending_later(lock);
  return sent;
}

bool Connection::send_fork(const wire::Fork& fork, std::span<const int> descriptors) noexcept {
  const std::lock_guard lock(mutex_);
  return line_(lock).send_fork(fork, descriptors);
}

void Connection::signal_release() noexcept {
  const std::lock_guard lock(mutex_);
  line_(lock).signal_release();
  finish_sending_later(lock);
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
  line_(lock).look_at_lifeline();
  return line_(lock).gone();
}

bool Connection::is_silent_for(Nanos duration) const {
  const std::lock_guard lock(mutex_);
  return later_by(state_(lock).silence.asked(), duration) <= monotonic_now() &&
         !(line_(lock).socket() && line_(lock).socket()->has_reply());
}

std::optional<std::vector<wire::Pool>> Connection::take_resumption() {
  const std::lock_guard lock(mutex_);
  return line_(lock).take_resumption();
}

std::vector<std::string> Connection::features() const {
  const std::lock_guard lock(mutex_);
  return line_(lock).features();
}

void Connection::break_socket() noexcept {
  const std::lock_guard lock(mutex_);
  line_(lock).drop_socket();
  calls_(lock).wake_all();
}

void Connection::abort_calls() noexcept {
  const std::lock_guard lock(mutex_);
  state_(lock).calls_aborted = true;
  calls_(lock).close_client();
  if (state_(lock).reading && line_(lock).socket()) ask_for_status(lock);
}

void Connection::hang_up() noexcept {
  const std::lock_guard lock(mutex_);
  state_(lock).hung_up = true;
  line_(lock).cut();
  calls_(lock).wake_all();
}

MappedFile Connection::abandon_in_child(ConnectionLocked lock) noexcept {
  MappedFile presence = line_(lock).abandon();
  state_(lock).left_behind = true;
  return presence;
}

}  // namespace tensord::detail
