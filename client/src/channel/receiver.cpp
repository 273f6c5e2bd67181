#include <algorithm>

#include "base/text.hpp"
#include "channel/end.hpp"
#include "session/client_state.hpp"

namespace tensord {
namespace detail {

// A request that has been received. Unless it is answered, its end declines it.
class Question {
 public:
  Question(std::shared_ptr<ReceiverEnd> end, std::weak_ptr<ChannelLink> link, std::uint64_t sequence)
      : end_(std::move(end)), link_(std::move(link)), sequence_(sequence) {}
  Question(const Question&) = delete;
  Question& operator=(const Question&) = delete;
  ~Question();

  bool answer(const Value& value, const SendOptions& options);

 private:
  std::shared_ptr<ReceiverEnd> end_;
  // A request that is kept must not keep the link of a sender that has left.
  std::weak_ptr<ChannelLink> link_;
  const std::uint64_t sequence_;
  std::atomic<bool> answered_ = false;
};

class ReceiverEnd final : public End, public std::enable_shared_from_this<ReceiverEnd> {
 public:
  ReceiverEnd(ClientState& client, std::string_view channel, const ReceiverOptions& options)
      : End(client,
            {.channel = std::string(channel),
             .receiver = true,
             .latest = options.policy == Policy::latest,
             .depth = options.depth.value_or(options.policy == Policy::latest ? 1 : 8)},
            options.spin),
        until_closed_(options.until_closed) {}

  [[gnu::flatten]] Message receive(Nanos timeout) {
    Message message;
    const Call call(*this, timeout, kGrace);
    Lock lock = enter();
    Taken taken;
    while (true) {
      const bool arrived = wait(lock, timeout, shared::kForMessage, [&] { return take_next(lock, taken); });
      if (sleeper().has_descriptor(lock)) update_descriptor(lock);
      if (!arrived || open_taken(lock, taken, message)) return message;
    }
  }

  bool reply(ChannelLink& link, std::uint64_t sequence, OutgoingMessage& message) {
    if (closed_ && !left_behind()) return false;
    const Lock lock = enter();
    if (link.closed(lock)) return false;
    if (!link.lender.may_read(lock, message)) {
      fail(Code::permission_denied, "the caller may not read the pool that the reply lies in; reply from another");
    }
    if (!link.lender.has_room(lock, message)) {
      fail(Code::out_of_memory, "the caller has no room for the reply: it keeps as much as its quota allows");
    }
    for (const StorageRef& part : message.parts()) session_->holds().freeze_to_lend(lock, pool_storage_in(*part));
    message.envelope.address(sequence, false);
    link.lender.lend(lock, message);
    announce_reply(lock, link);
    link.lender.sweep_after_lending(lock);
    return true;
  }

  [[gnu::noinline]] void decline(ChannelLink& link, std::uint64_t sequence) noexcept {
    if (left_behind()) return;
    const Lock lock = session_->lock();
    if (link.closed(lock) || !link.lender.ring_has_room(lock)) return;
    Envelope envelope;
    envelope.pack_declined();
    envelope.address(sequence, false);
    link.lender.publish(lock, envelope, 0);
    announce_reply(lock, link);
  }

  std::uint64_t dropped() {
    const Lock lock = closed_ && !left_behind() ? session_->lock() : enter();
    return links_.missed(lock);
  }

  int descriptor() {
    const Lock lock = enter_at_once();
    const int descriptor = sleeper().descriptor(lock);
    raised_(lock) = false;
    update_descriptor(lock);
    return descriptor;
  }

  [[noreturn]] void fail_nothing_came() const {
    fail(Code::timeout, "timed out: no message has come on channel ", quote(join_.channel));
  }

 private:
  static void announce_reply(Locked lock, const ChannelLink& link) {
    std::atomic_thread_fence(std::memory_order_seq_cst);
    link.ring(lock, shared::kForMessage);
  }

  [[nodiscard]] bool finished(Locked lock) const { return until_closed_ && links_.all_gone(lock); }

  [[gnu::flatten]] bool take_next(Lock& lock, Taken& taken) {
    if (!unopened_(lock).empty()) {
      taken = unopened_(lock).front();
      unopened_(lock).erase(unopened_(lock).begin());
      return true;
    }
    for (std::size_t left = links_(lock).size(); left > 0 && !links_(lock).empty(); --left) {
      if (turn_(lock) >= links_(lock).size()) turn_(lock) = 0;
      ChannelLink& link = *links_(lock)[turn_(lock)];
      const Borrower::Arrival arrival = link.borrower.take(lock, taken.envelope);
      if (arrival == Borrower::Arrival::message && !taken.envelope.has(Envelope::kDeclined)) {
        taken.link = &link;
        if (link.closed(lock) && !link.borrower.has_queued(lock)) {
          drop(lock, link);
        } else {
          ++turn_(lock);
        }
        return true;
      }
      if (arrival != Borrower::Arrival::nothing) {
        cut(lock, link);
      } else if (link.closed(lock)) {
        drop(lock, link);
      } else {
        ++turn_(lock);
      }
    }
    if (finished(lock)) fail(Code::closed, "all senders of channel ", quote(join_.channel), " have gone");
    return false;
  }

  bool open_taken(Lock& lock, Taken& taken, Message& message) {
    const auto link = taken.envelope.has(Envelope::kRequest) ? taken.link->shared_from_this() : nullptr;
    const auto question = [&] {
      return std::make_shared<Question>(shared_from_this(), link, taken.envelope.sequence());
    };
    try {
      if (!open(lock, taken, message)) return false;
    } catch (...) {
      if (taken.link != nullptr) unopened_(lock).insert(unopened_(lock).begin(), taken);
      if (lock) lock.unlock();
      if (link && taken.link == nullptr) decline(*link, taken.envelope.sequence());
      throw;
    }
    if (link) ChannelAccess::ask(message, question());
    return true;
  }

  // Leaves the descriptor readable if a call would find something, and otherwise has it become so when one would.
  [[gnu::noinline]] void update_descriptor(Locked lock) {
    const auto has_something = [&] {
      return has_news(lock) || finished(lock) || !unopened_(lock).empty() ||
             std::any_of(links_(lock).begin(), links_(lock).end(),
                         [&](const auto& link) { return link->closed(lock) || link->borrower.has_queued(lock); });
    };
    if (!has_something()) {
      waiters_->clear_descriptor(lock);
      raised_(lock) = false;
      links_.arm_descriptor(lock, shared::kForMessage);
    }
    if (has_something() && !std::exchange(raised_(lock), true)) sleeper().raise_descriptor(lock);
  }

  const bool until_closed_;
  Guarded<std::size_t, Locked> turn_;
  Guarded<bool, Locked> raised_;
};

Question::~Question() {
  if (const auto link = link_.lock(); link && !answered_) end_->decline(*link, sequence_);
}

bool Question::answer(const Value& value, const SendOptions& options) {
  if (answered_.exchange(true)) fail(Code::invalid_argument, "the request has been answered already");
  AtExit may_try_again([this] { answered_ = false; });
  const TimeLimit limit(options.placement.timeout);
  OutgoingMessage message(end_->session(), value, options);
  const auto link = link_.lock();
  const bool delivered = link && end_->reply(*link, sequence_, message);
  may_try_again.dismiss();
  // A message that is kept must not keep its receiver in the channel.
  end_.reset();
  return delivered;
}

}  // namespace detail

namespace {

detail::ReceiverEnd& require_open(const std::shared_ptr<detail::ReceiverEnd>& end) {
  if (!end) fail(Code::closed, "the receiver is empty; make one with Client::receiver()");
  return *end;
}

}  // namespace

Receiver Client::receiver(std::string_view channel, const ReceiverOptions& options) const {
  return detail::ChannelAccess::receiver(
      detail::make_end<detail::ReceiverEnd>(detail::ClientState::of(*this), channel, options));
}

void Receiver::close() noexcept {
  if (end_) end_->close();
}

Message Receiver::try_recv(Seconds timeout) const { return require_open(end_).receive(from_seconds(timeout.count())); }

Message Receiver::recv(Seconds timeout) const {
  Message message = require_open(end_).receive(timeout == kForever ? kNever : from_seconds(timeout.count()));
  if (!message) end_->fail_nothing_came();
  return message;
}

std::uint64_t Receiver::dropped() const { return require_open(end_).dropped(); }
int Receiver::fd() const { return require_open(end_).descriptor(); }

bool Message::reply(const Value& value, const SendOptions& options) const {
  if (!present_) fail(Code::closed, "the message is closed or empty");
  if (!question_)
    fail(Code::invalid_argument, "the message is no request, so nobody waits for a reply; use request() to send it");
  return question_->answer(value, options);
}

}  // namespace tensord
