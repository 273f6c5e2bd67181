#include "connection/connection.hpp"

#include <poll.h>
#include <sys/socket.h>

#include <algorithm>
#include <thread>

#include "base/at_exit.hpp"
#include "base/interrupt.hpp"
#include "base/text.hpp"
#include "shared/ledger.hpp"
#include "wire/limits.hpp"

namespace tensord::detail {
namespace {

using Arrival = wire::Inbox::Arrival;

// How long a daemon that has not closed the lifeline may stay out of reach.
constexpr Nanos kPatience = 30 * kSecond;
// How often one call may break its link before it gives up.
constexpr unsigned kMostAttempts = 20;

// Before a one-way request on the link, the daemon handles what is on the lifeline.
std::string barrier() { return frame_of({.call = wire::Release{}}); }

// Null for a call that never waits.
std::uint64_t* timeout_of(wire::Call& call) {
  const auto find = [](auto& message) -> std::uint64_t* {
    if constexpr (requires { message.timeout; }) return message.timeout != 0 ? &message.timeout : nullptr;
    return nullptr;
  };
  return std::visit(find, call);
}

}  // namespace

struct Connection::Pending {
  wire::Request request;
  std::shared_ptr<Link> sent_on;
  std::optional<Response> response;
  bool aborted = false;
  bool posted = false;  // Its reply has yet to be looked for in the mailbox.
};

Connection::Connection(Address address, Fd lifeline, std::shared_ptr<Link> link, const MappedFile& ledger)
    : address_(std::move(address)),
      mailbox_(shared::Ledger(ledger.data()).header().mailbox),
      lost_(link == nullptr),
      lifeline_(std::make_shared<Fd>(std::move(lifeline))),
      link_(std::move(link)),
      spinner_(address_.spin) {}

Response Connection::call(wire::Call call, std::span<const int> descriptors) {
  Pending pending{{.descriptors = static_cast<std::uint32_t>(descriptors.size()), .call = std::move(call)}};
  std::unique_lock lock(mutex_);
  // It may have begun just before the client was closed.
  pending.aborted = calls_aborted_ && std::holds_alternative<wire::Get>(pending.request.call);
  pending.request.id = ++last_id_;
  pending.request.received.swap(received_);
  pending_.push_back(&pending);
  AtExit give_up([&] {
    if (!lock) lock.lock();
    std::erase(pending_, &pending);
    lock.unlock();
    notify(wire::Cancel{pending.request.id});
  });

  std::uint64_t* const timeout = timeout_of(pending.request.call);
  const Nanos deadline = timeout != nullptr ? later_by(monotonic_now(), *timeout) : kNever;
  Nanos last_attempt = 0;
  for (unsigned attempts = 0; !pending.response;) {
    if (pending.aborted || hung_up_) fail(Code::closed, "the client was closed");
    if (lost() && !refusal_.empty()) fail(Code::out_of_memory, "the daemon has refused this process: ", refusal_);
    if (lost())
      fail(Code::unavailable, "the daemon at ", quote(address_.path), " has gone, and all that it held with it");
    if (pending.sent_on == link_) {
      take_turn(lock, pending);
      continue;
    }
    if (pending.sent_on) {
      const Nanos now = monotonic_now();
      // A wait outlasts any number of restarts.
      const bool to_blame = timeout == nullptr || pending.sent_on->refused;
      attempts = now - std::exchange(last_attempt, now) > kSecond || !to_blame ? 0 : attempts + 1;
      if (timeout != nullptr) *timeout = std::max<Nanos>(time_until(deadline, now), 1);
      if (attempts == kMostAttempts) fail(Code::unavailable, "the daemon keeps closing the connection; see its log");
    }
    pending.sent_on = link_;
    // Only the mailbox needs it encoded under the lock.
    std::string frame = may_post(pending.request) ? frame_of(pending.request) : std::string();
    pending.posted = !frame.empty() && mailbox_.post(std::string_view(frame).substr(wire::kHeaderBytes));
    if (pending.posted) continue;
    lock.unlock();
    if (frame.empty()) frame = frame_of(pending.request);
    send(*pending.sent_on, frame, pending.request.id, descriptors);
    lock.lock();
  }

  give_up.dismiss();
  std::erase(pending_, &pending);
  received_.push_back(pending.request.id);
  return std::move(*pending.response);
}

void Connection::send(Link& link, std::string_view frame, std::uint64_t id, std::span<const int> descriptors) {
  const std::lock_guard lock(sending_);
  // The reader then sees the link's end.
  if (!link.send(frame, id, descriptors)) ::shutdown(link.socket.get(), SHUT_RDWR);
}

// Only a call that is alone, and so reads next.
bool Connection::may_post(const wire::Request& request) const {
  return pending_.size() <= 1 && request.descriptors == 0 && link_->settled() && mailbox_.is_open();
}

// Returns false if the reply comes on the link.
bool Connection::collect_posted(Pending& pending) {
  if (!std::exchange(pending.posted, false)) return false;
  spinner_.poll([this] { return soon([this] { return !mailbox_.is_posted(); }); });
  shared::Mailbox::Copy copy;
  const std::optional<std::string_view> reply = mailbox_.collect(copy);
  if (reply) pending.response.emplace(Response{decode_reply(*reply)});
  return reply.has_value();
}

// Reads once, or waits while another thread does.
void Connection::take_turn(std::unique_lock<std::mutex>& lock, Pending& pending) {
  if (reading_ && interrupt_check.load() == nullptr) return changed_.wait(lock);
  if (reading_) {
    changed_.wait_for(lock, std::chrono::nanoseconds(kSleepSlice));
  } else {
    reading_ = true;
    const AtExit hand_over([&] {
      if (!lock) lock.lock();
      reading_ = false;
      changed_.notify_all();
    });
    lock.unlock();
    if (!collect_posted(pending) && !receive(*pending.sent_on)) {
      std::shared_ptr<Link> link = reconnect();
      lock.lock();
      if (link) refusal_.clear();
      if (link && !hung_up_) link->send(barrier());
      if (lost_ || (link && !hung_up_)) link_ = std::move(link);
    }
  }
  if (pending.response) return;
  lock.unlock();
  check_interrupt();
  lock.lock();
}

// Returns false when the link has ended.
bool Connection::receive(Link& link) {
  try {
    Arrival arrival = Arrival::nothing;
    const auto arrived = [&] { return (arrival = link.inbox.receive(link.socket.get(), false)) != Arrival::nothing; };
    if (!spinner_.poll(arrived)) arrival = link.inbox.receive(link.socket.get(), true);

    while (std::optional<Response> response = link.next_response()) {
      if (response->reply.id == 0) link.refused = true;
      const std::lock_guard lock(mutex_);
      if (const auto* failure = std::get_if<wire::Failure>(&response->reply.result);
          failure != nullptr && response->reply.id == 0 &&
          failure->code == static_cast<std::uint32_t>(Code::out_of_memory)) {
        refusal_ = failure->message;
      }
      const auto caller = std::find_if(pending_.begin(), pending_.end(), [&](const Pending* pending) {
        return pending->request.id == response->reply.id;
      });
      if (caller != pending_.end()) (*caller)->response = std::move(response);
    }
    return arrival != Arrival::closed;
  } catch (const Error&) {
    return false;
  }
}

// One attempt, so that the caller can be interrupted between them. Returns null if there is no new link.
std::shared_ptr<Link> Connection::reconnect() {
  const Nanos now = monotonic_now();
  broken_since_ = std::min(broken_since_, now);
  try {
    if (!lifeline_holds()) fail(Code::not_found, "the lifeline is closed");
    if (Fd socket = wire::connect_to(address_.path)) {
      auto link = std::make_shared<Link>(std::move(socket));
      const wire::Hello hello{.version = wire::kVersion, .secret = address_.secret, .resume = true};
      wire::Welcome welcome = greet(*link, hello, {}, now + kSecond, false);
      const std::lock_guard lock(mutex_);
      resumed_pools_ = std::move(welcome.pools);
      resumed_ = true;
      broken_since_ = kNever;
      return link;
    }
  } catch (const Error& error) {
    if (error.code() == Code::not_found) lost_ = true;
    if (lost_) return nullptr;
    if (error.code() != Code::unavailable) throw;
  }
  if (now - broken_since_ >= kPatience) {
    // The client is not lost, so a later call may try again.
    broken_since_ = kNever;
    fail(Code::unavailable, "cannot reach the daemon at ", quote(address_.path), " again");
  }
  std::this_thread::sleep_for(std::chrono::milliseconds(2));
  return nullptr;
}

bool Connection::notify(wire::Call call, std::span<const int> descriptors) noexcept {
  const std::shared_ptr<Fd> socket = lifeline();
  if (!socket || lost()) return false;
  // A Cancel may overtake its request, so it follows it too.
  const std::string reminder = std::holds_alternative<wire::Cancel>(call) ? frame_of({.call = call}) : barrier();
  {
    const std::lock_guard sending(sending_);
    std::string notice(1, wire::kNoticeMark);
    wire::append_frame(wire::Request{.id = ++last_notice_,
                                     .descriptors = static_cast<std::uint32_t>(descriptors.size()),
                                     .call = std::move(call)},
                       notice);
    if (!wire::send_all(socket->get(), notice, descriptors)) return false;
  }
  std::unique_lock lock(mutex_);
  const std::shared_ptr<Link> link = link_;
  lock.unlock();
  // If this link has broken, the next begins with a barrier.
  const std::lock_guard sending(sending_);
  if (link) link->send(reminder);
  return true;
}

// If the lifeline is full, the daemon has a nudge to read already.
void Connection::nudge() const noexcept {
  if (const std::shared_ptr<Fd> socket = lifeline()) wire::send_some(socket->get(), "!", {}, false);
}

std::shared_ptr<Fd> Connection::lifeline() const {
  const std::lock_guard lock(mutex_);
  return lifeline_;
}

bool Connection::lifeline_holds() const {
  const std::shared_ptr<Fd> socket = lifeline();
  pollfd hung_up{.fd = socket ? socket->get() : -1};
  return socket && ::poll(&hung_up, 1, 0) <= 0;
}

// No daemon stops and starts again in less time than that.
bool Connection::found_lost() {
  if (const Nanos now = monotonic_now();
      !lost() && now > lifeline_seen_.load(std::memory_order_relaxed) + kMillisecond) {
    if (!lifeline_holds()) lost_ = true;
    lifeline_seen_.store(now, std::memory_order_relaxed);
  }
  return lost();
}

std::optional<std::vector<wire::Pool>> Connection::take_resumption() {
  const std::lock_guard lock(mutex_);
  if (!resumed_.exchange(false)) return std::nullopt;
  return std::move(resumed_pools_);
}

void Connection::break_link() noexcept {
  const std::lock_guard lock(mutex_);
  if (!link_) return;
  ::shutdown(link_->socket.get(), SHUT_RDWR);
  // It fails, but keeps the next call out of the mailbox, where that would never find the link broken.
  link_->send(barrier());
}

void Connection::abort_calls() noexcept {
  std::unique_lock lock(mutex_);
  calls_aborted_ = true;
  if (pending_.empty()) return;
  for (Pending* pending : pending_) pending->aborted = true;
  changed_.notify_all();
  const std::shared_ptr<Link> link = link_;
  const std::uint64_t id = ++last_id_;
  lock.unlock();
  // The reply, which nobody waits for, wakes the thread that is reading.
  if (link) send(*link, frame_of({.id = id, .call = wire::GetStatus{}}), id);
}

void Connection::hang_up() noexcept {
  const std::lock_guard lock(mutex_);
  hung_up_ = true;
  // Other threads may be using the descriptors, so they are closed only when those are done.
  if (lifeline_) ::shutdown(lifeline_->get(), SHUT_RDWR);
  lifeline_.reset();
  if (link_) ::shutdown(link_->socket.get(), SHUT_RDWR);
  link_.reset();
  changed_.notify_all();
}

void Connection::abandon_in_child() noexcept {
  if (lifeline_) lifeline_->reset();
  if (link_) link_->socket.reset();
  mutex_.unlock();
}

}  // namespace tensord::detail
