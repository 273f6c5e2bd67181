#include <map>

#include "base/text.hpp"
#include "channel/end.hpp"
#include "session/client_state.hpp"

namespace tensord {
namespace detail {

// One request, from when it is sent until its PendingAnswer goes.
class Request {
 public:
  explicit Request(std::shared_ptr<SenderEnd> sender) : end(std::move(sender)) {}
  Request(const Request&) = delete;
  Request& operator=(const Request&) = delete;
  ~Request();

  const std::shared_ptr<SenderEnd> end;
  std::optional<std::uint64_t> sequence;  // While the sender has it on record.
  std::uint32_t reached = 0;
  std::uint32_t may_answer = 0;
  Taken answer;
};

class SenderEnd final : public End {
 public:
  SenderEnd(ClientState& client, std::string_view channel, const SenderOptions& options)
      : End(client, {.channel = std::string(channel), .max_held = options.max_held.value_or(0)}, options.spin),
        min_receivers_(options.min_receivers) {}

  std::uint32_t send(OutgoingMessage& message, Nanos timeout, Request* request = nullptr) {
    const Call call(*this, timeout);
    Lock lock = enter();
    const bool asks = request != nullptr;
    const auto too_many = [&] { return asks && requests_(lock).size() >= shared::kMaxRequests; };
    const auto ready = [&] {
      collect_answers(lock);
      return too_many() || can_send(lock, message, asks);
    };
    if (!wait(lock, timeout, shared::kForRoom | (asks ? shared::kForMessage : 0), ready)) fail_to_send(lock, message);
    if (too_many()) {
      fail(Code::out_of_memory, "a sender can wait for at most ", shared::kMaxRequests,
           " answers at once; wait for some, or use another sender");
    }

    for (const StorageRef& part : message.parts()) session_->holds().freeze_to_lend(lock, pool_storage_in(*part));
    const std::uint64_t sequence = sent_(lock)++;
    message.envelope.address(sequence, asks);
    std::uint32_t reached = 0;
    for (const auto& link : links_(lock)) reached += offer(lock, *link, message, asks) ? 1 : 0;
    std::atomic_thread_fence(std::memory_order_seq_cst);
    for (const auto& link : links_(lock)) link->ring(lock, shared::kForMessage);

    // While the receivers are at work.
    for (const auto& link : links_(lock)) {
      link->lender.count_offer(lock, sent_(lock));
      link->lender.sweep_after_lending(lock);
      if (!link->lender.dropped_requests(lock).empty()) note_dropped_requests(lock, *link);
    }
    if (asks) {
      request->sequence = sequence;
      request->reached = request->may_answer = reached;
      requests_(lock)[sequence] = request;
    }
    return reached;
  }

  Message await(Request& request, Nanos timeout) {
    Message message;
    const Call call(*this, timeout, kGrace);
    Lock lock = enter();
    if (!wait(lock, timeout, shared::kForMessage, [&] { return is_settled(lock, request); })) return message;
    if (!request.sequence) fail(Code::closed, "the answer has been taken already");
    if (request.answer.link == nullptr) fail_unanswered(request);

    Taken answer = std::exchange(request.answer, {});
    const std::uint64_t sequence = *std::exchange(request.sequence, {});
    requests_(lock).erase(sequence);
    const AtExit keep_for_another_try([&] {
      if (answer.link == nullptr) return;
      request.answer = answer;
      request.sequence = sequence;
      requests_(lock)[sequence] = &request;
    });
    if (!open(lock, answer, message)) fail_unanswered(request);
    return message;
  }

  bool may_be_settled(Request& request) {
    Lock lock = enter_at_once();
    return has_news(lock) || wait(lock, 0, shared::kForMessage, [&] { return is_settled(lock, request); });
  }

  void forget(Request& request) noexcept {
    if (left_behind()) return;
    const Lock lock = session_->lock();
    if (request.sequence) requests_(lock).erase(*request.sequence);
    if (request.answer.link != nullptr) request.answer.link->borrower.discard(lock, request.answer.envelope);
  }

  int descriptor() {
    const Lock lock = enter_at_once();
    return sleeper().descriptor(lock);
  }

  void clear() {
    const Lock lock = enter_at_once();
    if (sleeper().has_descriptor(lock)) waiters_->clear_descriptor(lock);
  }

  [[noreturn]] void fail_no_answer_yet() const {
    fail(Code::timeout, "timed out: no answer has come on channel ", quote(join_.channel));
  }

 private:
  static bool reaches(Locked lock, const ChannelLink& link, const OutgoingMessage& message) {
    return !link.closed(lock) && link.lender.may_read(lock, message);
  }
  static bool can_ask(Locked lock, const ChannelLink& link, bool asks) {
    return !asks || link.unanswered(lock).size() < shared::kMaxRequests;
  }

  bool is_settled(Lock& lock, const Request& request) {
    collect_answers(lock);
    return !request.sequence || request.answer.link != nullptr || request.may_answer == 0;
  }

  bool can_send(Locked lock, const OutgoingMessage& message, bool asks) {
    std::uint32_t receivers = 0;
    for (const auto& link : links_(lock)) {
      if (!reaches(lock, *link, message)) continue;
      if (link->lender.may_block(lock, message) &&
          !(can_ask(lock, *link, asks) && link->lender.has_room(lock, message)))
        return false;
      ++receivers;
    }
    return receivers >= min_receivers_;
  }

  static bool offer(Locked lock, ChannelLink& link, const OutgoingMessage& message, bool asks) {
    if (!reaches(lock, link, message)) return false;
    if (!can_ask(lock, link, asks) || !link.lender.make_room(lock, message)) {
      link.lender.count_drop(lock);
      return false;
    }
    if (asks) link.unanswered(lock).insert(message.envelope.sequence());
    link.lender.lend(lock, message);
    return true;
  }

  [[gnu::noinline]] void note_dropped_requests(Locked lock, ChannelLink& link) {
    for (const std::uint64_t sequence : std::exchange(link.lender.dropped_requests(lock), {}))
      settle(lock, link, sequence);
    waiters_->wake_all(lock);
  }

  // The request that this link's receiver will now say no more about, if it still waits.
  Request* settle(Locked lock, ChannelLink& link, std::uint64_t sequence) {
    const auto found =
        link.unanswered(lock).erase(sequence) != 0 ? requests_(lock).find(sequence) : requests_(lock).end();
    if (found == requests_(lock).end()) return nullptr;
    assert(found->second->may_answer > 0);
    --found->second->may_answer;
    return found->second;
  }

  void collect_answers(Lock& lock) {
    for (std::size_t index = 0; index < links_(lock).size(); ++index) {
      if (!links_(lock)[index]->closed(lock) && links_(lock)[index]->unanswered(lock).empty()) continue;
      if (!collect_answers(lock, *links_(lock)[index])) index = SIZE_MAX;
    }
  }

  // Returns false if it has let go of the link, and so changed the list.
  [[gnu::noinline]] bool collect_answers(Lock& lock, ChannelLink& link) {
    Taken taken{&link};
    Borrower::Arrival arrival = Borrower::Arrival::nothing;
    while (!link.unanswered(lock).empty() &&
           (arrival = link.borrower.take(lock, taken.envelope)) == Borrower::Arrival::message) {
      const bool expected = link.unanswered(lock).contains(taken.envelope.sequence());
      Request* request = settle(lock, link, taken.envelope.sequence());
      if (request != nullptr && request->answer.link == nullptr && !taken.envelope.has(Envelope::kDeclined)) {
        request->answer = taken;
        continue;
      }
      link.borrower.discard(lock, taken.envelope);
      if (expected) continue;
      arrival = Borrower::Arrival::garbage;
      break;
    }
    if (!link.closed(lock) && arrival != Borrower::Arrival::garbage) return true;
    while (!link.unanswered(lock).empty()) settle(lock, link, *link.unanswered(lock).begin());
    if (arrival == Borrower::Arrival::garbage) {
      cut(lock, link);
    } else {
      drop(lock, link);
    }
    return false;
  }

  [[noreturn, gnu::noinline]] void fail_to_send(Locked lock, const OutgoingMessage& message) const {
    const auto receivers = std::count_if(links_(lock).begin(), links_(lock).end(),
                                         [&](const auto& link) { return reaches(lock, *link, message); });
    if (receivers < min_receivers_) {
      fail(Code::timeout, "timed out: channel ", quote(join_.channel), " has ", receivers, " of the ", min_receivers_,
           " receivers that min_receivers asks for");
    }
    fail(Code::timeout, "timed out: a receiver on channel ", quote(join_.channel),
         " is full; tensorctl channels shows which");
  }

  [[noreturn]] void fail_unanswered(const Request& request) const {
    if (request.reached == 0) {
      fail(Code::unavailable, "the request reached no receiver on channel ", quote(join_.channel),
           "; give the sender min_receivers=1 to wait for one");
    }
    fail(Code::unavailable, "the request on channel ", quote(join_.channel),
         " gets no answer: its receiver has dropped it or has ended");
  }

  const std::uint32_t min_receivers_;
  Guarded<std::uint64_t, Locked> sent_;
  Guarded<std::map<std::uint64_t, Request*>, Locked> requests_;
};

Request::~Request() { end->forget(*this); }

bool ChannelAccess::may_be_settled(const PendingAnswer& pending) noexcept {
  try {
    return !pending.state_ || pending.state_->end->may_be_settled(*pending.state_);
  } catch (const Error&) {
    return true;
  }
}

}  // namespace detail

namespace {

template <class State>
State& require_open(const std::shared_ptr<State>& state) {
  if (!state) fail(Code::closed, "the sender or the pending answer is closed or empty");
  return *state;
}

detail::Session& session_of(const std::shared_ptr<detail::SenderEnd>& end) { return require_open(end).session(); }

}  // namespace

Sender Client::sender(std::string_view channel, const SenderOptions& options) const {
  if (options.max_held == 0U) fail(Code::invalid_argument, "max_held must be at least 1; leave it out for no limit");
  return detail::ChannelAccess::sender(
      detail::make_end<detail::SenderEnd>(detail::ClientState::of(*this), channel, options));
}

void Sender::close() noexcept {
  if (end_) end_->close();
}

// The hot paths are flattened, and what they seldom need is kept out of line.
[[gnu::flatten]] std::uint32_t Sender::send(const Tensor& tensor) const {
  detail::OutgoingMessage message(session_of(end_), tensor);
  return end_->send(message, kNever);
}

std::uint32_t Sender::send(const Value& value, const SendOptions& options) const {
  const Nanos timeout = from_seconds(options.timeout.count());
  detail::OutgoingMessage message(session_of(end_), value, options);
  return end_->send(message, timeout);
}

PendingAnswer Sender::begin_request(const Value& value, const SendOptions& options) const {
  const Nanos timeout = from_seconds(options.timeout.count());
  detail::OutgoingMessage message(session_of(end_), value, options);
  auto request = std::make_shared<detail::Request>(end_);
  end_->send(message, timeout, request.get());
  return detail::ChannelAccess::pending(std::move(request));
}

Message Sender::request(const Value& value, const SendOptions& options) const {
  const Nanos start = monotonic_now();
  const PendingAnswer pending = begin_request(value, options);
  return pending.wait(options.timeout - Seconds(to_seconds(monotonic_now() - start)));
}

int Sender::fd() const { return require_open(end_).descriptor(); }
void Sender::clear_fd() const { require_open(end_).clear(); }

Message PendingAnswer::try_wait(Seconds timeout) const {
  return require_open(state_).end->await(*state_, from_seconds(timeout.count()));
}

Message PendingAnswer::wait(Seconds timeout) const {
  Message answer = try_wait(timeout);
  if (!answer) state_->end->fail_no_answer_yet();
  return answer;
}

}  // namespace tensord
