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
      if (sleeper_->has_descriptor()) update_descriptor();
      if (!arrived || open_taken(lock, taken, message)) return message;
    }
  }

  bool reply(ChannelLink& link, std::uint64_t sequence, OutgoingMessage& message) {
    if (closed_ && !left_behind()) return false;
    const Lock lock = enter();
    if (link.closed()) return false;
    if (!link.lender.may_read(message)) {
      fail(Code::permission_denied, "the caller may not read the pool that the reply lies in; reply from another");
    }
    if (!link.lender.has_room(message)) {
      fail(Code::out_of_memory, "the caller has no room for the reply: it keeps as much as its quota allows");
    }
    for (const StorageRef& part : message.parts()) session_->freeze_to_lend(pool_storage_in(*part));
    message.envelope.address(sequence, false);
    link.lender.lend(message);
    announce_reply(link);
    link.lender.sweep_after_lending();
    return true;
  }

  [[gnu::noinline]] void decline(ChannelLink& link, std::uint64_t sequence) noexcept {
    if (left_behind()) return;
    const Lock lock(session_->channel_mutex());
    if (link.closed() || !link.lender.ring_has_room()) return;
    Envelope envelope;
    envelope.pack_declined();
    envelope.address(sequence, false);
    link.lender.publish(envelope, 0);
    announce_reply(link);
  }

  std::uint64_t dropped() {
    const Lock lock = closed_ && !left_behind() ? Lock(session_->channel_mutex()) : enter();
    std::uint64_t dropped = missed_;
    for (const auto& link : links_) dropped += link->borrower.dropped();
    return dropped;
  }

  int descriptor() {
    const Lock lock = enter_at_once();
    const int descriptor = sleeper_->descriptor();
    raised_ = false;
    update_descriptor();
    return descriptor;
  }

  [[noreturn]] void fail_nothing_came() const {
    fail(Code::timeout, "timed out: no message has come on channel ", quote(join_.channel));
  }

 private:
  static void announce_reply(const ChannelLink& link) {
    std::atomic_thread_fence(std::memory_order_seq_cst);
    link.ring(shared::kForMessage);
  }

  [[nodiscard]] bool finished() const { return until_closed_ && ever_linked_ && links_.empty(); }

  [[gnu::flatten]] bool take_next(Lock& lock, Taken& taken) {
    if (!unopened_.empty()) {
      taken = unopened_.front();
      unopened_.erase(unopened_.begin());
      return true;
    }
    for (std::size_t left = links_.size(); left > 0 && !links_.empty(); --left) {
      if (turn_ >= links_.size()) turn_ = 0;
      ChannelLink& link = *links_[turn_];
      const Borrower::Arrival arrival = link.borrower.take(taken.envelope);
      if (arrival == Borrower::Arrival::message && !taken.envelope.has(Envelope::kDeclined)) {
        taken.link = &link;
        if (link.closed() && !link.borrower.has_queued()) {
          drop(link);
        } else {
          ++turn_;
        }
        return true;
      }
      if (arrival != Borrower::Arrival::nothing) {
        cut(lock, link);
      } else if (link.closed()) {
        drop(link);
      } else {
        ++turn_;
      }
    }
    if (finished()) fail(Code::closed, "all senders of channel ", quote(join_.channel), " have gone");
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
      if (taken.link != nullptr) unopened_.insert(unopened_.begin(), taken);
      if (lock) lock.unlock();
      if (link && taken.link == nullptr) decline(*link, taken.envelope.sequence());
      throw;
    }
    if (link) ChannelAccess::ask(message, question());
    return true;
  }

  // Leaves the descriptor readable if a call would find something, and otherwise has it become so when one would.
  [[gnu::noinline]] void update_descriptor() {
    const auto has_something = [this] {
      return has_news() || finished() || !unopened_.empty() ||
             std::any_of(links_.begin(), links_.end(),
                         [](const auto& link) { return link->closed() || link->borrower.has_queued(); });
    };
    if (!has_something()) {
      clear_descriptor();
      raised_ = false;
      arm_descriptor(shared::kForMessage);
    }
    if (has_something() && !std::exchange(raised_, true)) sleeper_->raise_descriptor();
  }

  const bool until_closed_;
  std::size_t turn_ = 0;
  bool raised_ = false;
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
