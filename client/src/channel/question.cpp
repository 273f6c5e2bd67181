#include "channel/question.hpp"

#include "base/text.hpp"
#include "wire/limits.hpp"

namespace tensord::detail {
namespace {

constexpr std::string_view kNotAStream = "the receiver answers this request in parts; send it with stream()";

void announce_reply(Locked lock, const ChannelLink& link) {
  std::atomic_thread_fence(std::memory_order_seq_cst);
  link.ring(lock, shared::kForMessage);
}

void require_readable(Locked lock, const ChannelLink& link, const OutgoingMessage& message) {
  if (link.lender.may_read(lock, message)) return;
  fail(Code::permission_denied, "the caller may not read the pool that the reply lies in; reply from another");
}

// Between two characters.
std::string shortened(std::string_view text, std::size_t most) {
  if (text.size() <= most) return std::string(text);
  std::size_t end = most - 3;
  while (end > 0 && (static_cast<unsigned char>(text[end]) & 0xC0) == 0x80) --end;
  return cat(text.substr(0, end), "...");
}

}  // namespace

Question::Question(std::shared_ptr<ReceiverEnd> end, const std::shared_ptr<ChannelLink>& link, const Envelope& request)
    : end_(end),
      kept_end_(std::move(end)),
      link_(link),
      sequence_(request.sequence()),
      slot_(request.slot()),
      wants_parts_(link->streams() && request.wants_parts()) {}

Question::~Question() {
  if (state_ != State::open || kept_end_->left_behind()) return;
  const std::shared_ptr<ReceiverEnd> end = kept_end_;
  say_last(*end, Envelope::Reply::whole, "", State::given_up);
}

bool Question::reply(const Value& value, const SendOptions& options) {
  const std::shared_ptr<ReceiverEnd> end = require_unanswered();
  if (!end) return false;
  const TimeLimit limit(options.placement.timeout);
  OutgoingMessage message(end->session(), value, options);
  return lend_last(*end, message, Envelope::Reply::whole);
}

bool Question::reply_part(const Value& value, const SendOptions& options, Nanos timeout) {
  const std::shared_ptr<ReceiverEnd> end = require_unanswered();
  if (!end) return false;
  const TimeLimit limit(std::max(timeout, from_seconds(options.placement.timeout.count())));
  if (wants_parts_ && !end->closed_) {
    OutgoingMessage message(end->session(), value, options);
    const std::uint64_t bytes = value.is_bundle() ? value.bundle().nbytes() : value.tensor().nbytes();
    const ReceiverEnd::Call call(*end, timeout);
    Lock lock = end->enter();
    std::shared_ptr<ChannelLink> link;
    const auto ready = [&] {
      link = link_to_caller(lock);
      if (link) require_readable(lock, *link, message);
      return !link || link->lender.has_room_for_part(lock, message, link->request_word(slot_), parts_(lock).count(),
                                                     parts_(lock).most_unread_with(bytes));
    };
    if (!end->wait(lock, timeout, shared::kForRoom, ready)) {
      tensord::fail(Code::timeout, "timed out: the caller on channel ", quote(end->join_.channel),
                    " has yet to read the earlier parts of this answer; try again later, or give a longer timeout");
    }
    if (!is_cancelled(lock, link.get())) {
      parts_(lock).add(bytes);
      lend(lock, *end, *link, message, Envelope::Reply::part);
      return true;
    }
  }
  say_last(*end, Envelope::Reply::failure, kNotAStream, State::given_up);
  return false;
}

bool Question::end() {
  const std::shared_ptr<ReceiverEnd> end = require_unanswered();
  if (!end) return false;
  if (wants_parts_) return say_last(*end, Envelope::Reply::end, "", State::answered);
  say_last(*end, Envelope::Reply::failure, kNotAStream, State::given_up);
  return false;
}

bool Question::fail(std::string_view text) {
  const std::shared_ptr<ReceiverEnd> end = require_unanswered();
  if (!end) return false;
  if (const auto link = link_.lock(); link && link->streams() && text.size() > Envelope::kMostText) {
    try {
      const std::string whole = shortened(text, wire::kMaxMetaBytes);
      const Value value = wrap(whole.data(), {static_cast<std::int64_t>(whole.size())}, DType::uint8);
      OutgoingMessage message(end->session(), value, {});
      return lend_last(*end, message, Envelope::Reply::failure);
    } catch (const Error& error) {
      // The failure may be that very lack of room.
      if (error.code() != Code::out_of_memory && error.code() != Code::permission_denied) throw;
    }
  }
  return say_last(*end, Envelope::Reply::failure, shortened(text, Envelope::kMostText), State::answered);
}

bool Question::cancelled() const {
  const std::shared_ptr<ReceiverEnd> end = end_.lock();
  if (state_ != State::open || !end) return state_ == State::given_up;
  if (end->closed_) return true;
  const Lock lock = end->enter();
  return state_ == State::open ? is_cancelled(lock, link_.lock().get()) : state_ == State::given_up;
}

std::shared_ptr<ReceiverEnd> Question::require_unanswered() const {
  std::shared_ptr<ReceiverEnd> end = end_.lock();
  if (state_ == State::answered) tensord::fail(Code::invalid_argument, "the request has been answered already");
  return state_ == State::open ? end : nullptr;
}

std::shared_ptr<ChannelLink> Question::link_to_caller(Locked lock) const {
  std::shared_ptr<ChannelLink> link = link_.lock();
  if (state_ == State::answered) tensord::fail(Code::invalid_argument, "the request has been answered already");
  return state_ == State::open && link && !link->closed(lock) ? link : nullptr;
}

bool Question::is_cancelled(Locked lock, const ChannelLink* link) const {
  return link == nullptr || link->closed(lock) ||
         (link->streams() && (link->request_word(slot_).load() & shared::kCancelled) != 0);
}

bool Question::lend_last(ReceiverEnd& end, OutgoingMessage& message, Envelope::Reply kind) {
  end.session().channels().hints().before_sending();
  const Lock lock = end.closed_ ? end.session().lock() : end.enter();
  const std::shared_ptr<ChannelLink> link = link_to_caller(lock);
  if (link) {
    require_readable(lock, *link, message);
    if (!link->lender.has_room(lock, message.parts()))
      tensord::fail(Code::out_of_memory, "the caller has no room for the reply: it keeps as much as its quota allows");
  }
  // Its word may be another request's as soon as the reply is out.
  const bool is_wanted = wants_parts_ ? !is_cancelled(lock, link.get()) : link != nullptr;
  finish(lock, end, State::answered);
  if (link) lend(lock, end, *link, message, kind);
  return is_wanted;
}

bool Question::say_last(ReceiverEnd& end, Envelope::Reply kind, std::string_view text, State state) {
  const Lock lock = end.session().lock();
  const std::shared_ptr<ChannelLink> link = link_to_caller(lock);
  const bool is_wanted = !is_cancelled(lock, link.get());
  finish(lock, end, state);
  if (!link || !link->lender.ring_has_room(lock)) return false;
  Envelope envelope;
  envelope.pack_without_value(link->streams() ? text : "");
  envelope.address_reply(sequence_, link->streams() ? kind : Envelope::Reply::whole);
  link->lender.publish(lock, envelope);
  announce_reply(lock, *link);
  return is_wanted;
}

void Question::lend(Locked lock, ReceiverEnd& end, ChannelLink& link, OutgoingMessage& message,
                    Envelope::Reply kind) const {
  for (const StorageRef& part : message.parts()) end.session_->holds().freeze_to_lend(lock, pool_storage_in(*part));
  message.envelope.address_reply(sequence_, kind);
  link.lender.lend(lock, message);
  announce_reply(lock, link);
  link.lender.sweep_after_lending(lock);
}

// The caller has a reference to the end, so this is not the last.
void Question::finish(Locked lock, ReceiverEnd& end, State state) {
  if (state_ != State::open) return;
  state_.store(state, std::memory_order_release);
  end.load_.count_answered(lock);
  kept_end_.reset();
}

}  // namespace tensord::detail
