#include "channel/sender_end.hpp"

#include <algorithm>

#include "base/text.hpp"
#include "threads/background.hpp"

namespace tensord::detail {
namespace {

bool reaches(Locked lock, const ChannelLink& link, const OutgoingMessage& message) {
  return !link.closed(lock) && link.lender.may_read(lock, message);
}

[[noreturn]] void raise_failure(std::string_view text) {
  const bool is_text = is_utf8(text) && text.find('\0') == std::string_view::npos;
  throw Error(Code::failed, is_text ? std::string(text) : printable(text));
}

}  // namespace

SenderEnd::SenderEnd(ClientState& client, std::string_view channel, const SenderOptions& options, Retries retries)
    : End(client, {.channel = std::string(channel), .max_held = options.max_held.value_or(0)}, options.spin),
      min_receivers_(options.min_receivers),
      retries_(retries.count) {}

bool SenderEnd::send_at_once(const Tensor& tensor) {
  Session& own = session();
  own.channels().hints().before_sending();
  const TensorState& state = state_of(tensor);
  PoolStorage* storage = lendable_storage(own, state);
  if (storage == nullptr || storage->may_have_device_work() || !DenseMessage::can_be(state)) return false;
  const auto lock = own.guard();
  ChannelLink* link = is_current(lock) ? only_link(lock) : nullptr;
  if (link == nullptr || !link->lender.may_read(lock, *storage) || !link->lender.make_room(lock, {&state.storage, 1}))
    return false;

  own.holds().freeze_to_lend(lock, *storage);
  link->lender.lend(lock, DenseMessage(state, sent_(lock)++));
  std::atomic_thread_fence(std::memory_order_seq_cst);
  link->ring(lock, shared::kForMessage);
  link->lender.count_offer(lock, sent_(lock));
  link->lender.sweep_after_lending(lock);
  return true;
}

ChannelLink* SenderEnd::only_link(Locked lock) const {
  if (links_(lock).size() != 1 || min_receivers_ > 1 || !queues_(lock).empty()) return nullptr;
  ChannelLink& link = *links_(lock).front();
  return !link.closed(lock) && link.group().empty() && link.unanswered(lock).empty() ? &link : nullptr;
}

[[gnu::flatten]] std::uint32_t SenderEnd::send(OutgoingMessage& message, Nanos timeout, Answer* answer) {
  session_->channels().hints().before_sending();
  const Call call(*this, timeout);
  Lock lock = enter();
  const bool asks = answer != nullptr;
  const auto too_many = [&] { return asks && requests_.full(lock); };
  const auto ready = [&] {
    advance(lock);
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
  for (const auto& link : links_(lock)) reached += offer(lock, *link, message, answer) ? 1 : 0;
  for (WorkQueue& queue : queues_(lock))
    reached += queue.give(lock, message, asks && answer->wants_parts, retries_) ? 1 : 0;
  std::atomic_thread_fence(std::memory_order_seq_cst);
  for (const WorkQueue& queue : queues_(lock)) queue.wake_chosen(lock);
  for (const auto& link : links_(lock)) {
    if (link->group().empty()) link->ring(lock, shared::kForMessage);
  }

  // While the receivers are at work.
  for (const auto& link : links_(lock)) {
    link->lender.count_offer(lock, sent_(lock));
    link->lender.sweep_after_lending(lock);
    if (!link->lender.dropped_requests(lock).empty()) note_dropped_requests(lock, *link);
  }
  if (asks) {
    answer->reached = answer->may_answer = reached;
    requests_.open(lock, sequence, *answer);
  }
  if (queues_(lock).empty()) return reached;
  if (idle_rounds_(lock) != 0) start_tending(lock);
  for (WorkQueue& queue : queues_(lock)) queue.end_earlier(lock);
  kept_.let_go(lock);
  return reached;
}

bool SenderEnd::can_send(Locked lock, const OutgoingMessage& message, bool asks) {
  std::uint32_t receivers = 0;
  for (const auto& link : links_(lock)) {
    if (!reaches(lock, *link, message)) continue;
    if (link->group().empty() && link->lender.may_block(lock, message) &&
        ((asks && link->unanswered(lock).full()) || !link->lender.has_room(lock, message.parts())))
      return false;
    ++receivers;
  }
  return receivers >= min_receivers_ &&
         std::ranges::all_of(queues_(lock), [&](WorkQueue& queue) { return queue.choose(lock, message, asks); });
}

bool SenderEnd::offer(Locked lock, ChannelLink& link, const OutgoingMessage& message, const Answer* answer) {
  if (!link.group().empty() || !reaches(lock, link, message)) return false;
  if ((answer != nullptr && link.unanswered(lock).full()) || !link.lender.make_room(lock, message.parts())) {
    link.lender.count_drop(lock);
    return false;
  }
  answer != nullptr ? OpenRequests::ask(lock, link, message, answer->wants_parts) : link.lender.lend(lock, message);
  return true;
}

void SenderEnd::note_dropped_requests(Locked lock, ChannelLink& link) {
  for (const std::uint64_t sequence : std::exchange(link.lender.dropped_requests(lock), {}))
    requests_.settle(lock, link, sequence);
  waiters_->wake_all(lock);
}

void SenderEnd::collect_answers(Lock& lock) {
  for (std::size_t index = 0; index < links_(lock).size(); ++index) {
    if (!links_(lock)[index]->closed(lock) && links_(lock)[index]->unanswered(lock).empty()) continue;
    if (!collect_answers(lock, *links_(lock)[index])) index = SIZE_MAX;
  }
}

bool SenderEnd::collect_answers(Lock& lock, ChannelLink& link) {
  const auto retry = [&](std::uint64_t sequence) {
    return std::ranges::any_of(queues_(lock), [&](WorkQueue& queue) { return queue.retry(lock, link, sequence); });
  };
  const bool is_whole = requests_.collect(lock, link, std::cref(retry));
  if (is_whole && !link.closed(lock)) return true;
  if (is_whole) {
    for (WorkQueue& queue : queues_(lock)) queue.remove_member(lock, link);
  }
  requests_.settle_all(lock, link);
  is_whole ? drop(lock, link) : cut(lock, link);
  return false;
}

void SenderEnd::advance_queues(Locked lock) {
  if (listings_seen_(lock) != links_.listings(lock)) add_members(lock);
  for (auto queue = queues_(lock).begin(); queue != queues_(lock).end();) {
    queue->remove_detached(lock);
    if (queue->has_backlog(lock)) queue->give_backlog(lock, links_(lock).size() < min_receivers_);
    queue = queue->is_over(lock) ? queues_(lock).erase(queue) : std::next(queue);
  }
}

void SenderEnd::add_members(Locked lock) {
  listings_seen_(lock) = links_.listings(lock);
  for (const auto& link : links_(lock)) {
    if (link->group().empty()) continue;
    std::list<WorkQueue>& queues = queues_(lock);
    const auto found = std::ranges::find(queues, link->group(), &WorkQueue::name);
    (found != queues.end() ? *found : queues.emplace_back(link->group(), kept_, requests_)).add_member(lock, link);
  }
}

bool SenderEnd::is_settled(Lock& lock, const Answer& answer) {
  advance(lock);
  return !answer.sequence || !answer.parts.empty() || !answer.has_more_to_come();
}

Message SenderEnd::await(Answer& answer, Nanos timeout) {
  Message message;
  const Call call(*this, timeout, kGrace);
  Lock lock = enter();
  if (!wait(lock, timeout, shared::kForMessage, [&] { return is_settled(lock, answer); })) return message;
  if (answer.sequence) {
    answer.parts.empty() ? open_last(lock, answer, message) : open_part(lock, answer, message);
  } else if (!answer.wants_parts) {
    fail(Code::closed, "the answer has been taken already");
  }
  return message;
}

void SenderEnd::open_part(Lock& lock, Answer& answer, Message& message) {
  Taken part = OpenRequests::read_part(lock, answer);
  try {
    if (!open_reply(lock, part, message)) fail_unanswered(answer);
  } catch (...) {
    if (!lock) lock.lock();
    part.link != nullptr ? OpenRequests::put_part_back(lock, answer, part) : break_off(lock, answer, part);
    throw;
  }
}

void SenderEnd::open_last(Lock& lock, Answer& answer, Message& message) {
  if (answer.last.link == nullptr) fail_unanswered(answer);
  const bool is_failure = answer.last.envelope.reply() == Envelope::Reply::failure;
  if (!answer.last.envelope.has_loan()) {
    if (is_failure) raise_failure(answer.last.envelope.text());
    if (!answer.wants_parts) fail_unanswered(answer);
    return close_request(lock, answer);
  }
  Taken last = answer.last;
  answer.last.link = nullptr;
  close_request(lock, answer);
  try {
    if (!open_reply(lock, last, message)) fail_unanswered(answer);
    if (!is_failure) return;
    const Tensor text = message.tensor();
    const std::span<const std::uint8_t> bytes = text.values<std::uint8_t>();
    raise_failure({reinterpret_cast<const char*>(bytes.data()), bytes.size()});
  } catch (...) {
    if (!lock) lock.lock();
    break_off(lock, answer, last);
    // For another try, if it is still there.
    answer.last = last;
    throw;
  }
}

bool SenderEnd::open_reply(Lock& lock, Taken& reply, Message& message) {
  const std::shared_ptr<ChannelLink> link = reply.link->shared_from_this();
  if (open(lock, reply, message)) return true;
  // The link has been cut.
  requests_.settle_all(lock, *link);
  waiters_->wake_all(lock);
  return false;
}

// An answer that lacks this reply must not go on, nor seem to have ended well.
void SenderEnd::break_off(Locked lock, Answer& answer, const Taken& reply) {
  close_request(lock, answer);
  answer.may_answer = 0;
  answer.sequence = reply.envelope.sequence();
}

void SenderEnd::close_request(Locked lock, Answer& answer) noexcept {
  const bool was_full = requests_.full(lock);
  if (answer.sequence && answer.wants_parts && answer.may_answer > 0) start_tending(lock);
  requests_.close(lock, answer, links_(lock));
  // An event loop's calls wait for this.
  if (was_full) waiters_->wake_all(lock);
}

bool SenderEnd::may_be_settled(Answer& answer) {
  Lock lock = enter_at_once();
  return has_news(lock) || wait(lock, 0, shared::kForMessage, [&] { return is_settled(lock, answer); });
}

bool SenderEnd::is_open(const Answer& answer) {
  const Lock lock = session().lock();
  return answer.sequence.has_value();
}

void SenderEnd::forget(Answer& answer) noexcept {
  if (!left_behind()) close_request(session_->lock(), answer);
}

void SenderEnd::clear() {
  const Lock lock = enter_at_once();
  if (sleeper().has_descriptor(lock)) waiters_->clear_descriptor(lock);
}

void SenderEnd::end_taken() noexcept {
  Lock lock = session_->lock();
  for (WorkQueue& queue : queues_(lock)) queue.end_taken(lock);
  kept_.let_go(lock);
}

void SenderEnd::start_tending(Locked lock) {
  const auto step = [weak = weak_from_this()] {
    const std::shared_ptr<SenderEnd> end = weak.lock();
    return !end || end->tend();
  };
  if (idle_rounds_(lock) || finish_in_background(step)) idle_rounds_(lock) = 0;
}

// Returns whether the thread can end.
bool SenderEnd::tend() {
  // About a second, so that a sender which is in use keeps its thread.
  constexpr int kMostIdleRounds = 20;
  try {
    const Call call(*this, 0, kGrace);
    Lock lock = enter_at_once();
    if (has_abandoned(lock) || (kept_.any(lock) && !session_->lost() && (has_news(lock) || needs_advance(lock)))) {
      catch_up(lock);
      advance(lock);
      waiters_->wake_all(lock);
    }
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the program's next call meets it too.
  }
  end_taken();
  Lock lock = session_->lock();
  if (session_->lost()) after_closing(lock);
  std::optional<int>& idle = idle_rounds_(lock);
  idle = kept_.any(lock) || has_abandoned(lock) ? 0 : idle.value_or(0) + 1;
  if (idle > kMostIdleRounds) idle.reset();
  return !idle;
}

bool SenderEnd::has_abandoned(Locked lock) {
  return !closed_ && !session_->lost() &&
         std::ranges::any_of(links_(lock), [&](const auto& link) { return requests_.has_abandoned(lock, *link); });
}

// Another call may have caught up with the news, and done nothing about it.
bool SenderEnd::needs_advance(Locked lock) const {
  return listings_seen_(lock) != links_.listings(lock) ||
         std::ranges::any_of(queues_(lock), [&](const WorkQueue& queue) { return queue.has_backlog(lock); });
}

// A member that has left while this sender lived must not lose its messages, if another has room for them.
void SenderEnd::before_closing(Lock& lock) noexcept {
  if (!kept_.any(lock) || session_->lost()) return;
  try {
    const Uninterrupted whole;
    const TimeLimit briefly(0, kWaitToLeave);
    catch_up(lock);
    advance(lock);
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): it closes all the same.
  }
}

void SenderEnd::after_closing(Lock& lock) noexcept {
  for (WorkQueue& queue : queues_(lock)) queue.end_all(lock);
  if (closed_) queues_(lock).clear();
  kept_.let_go(lock);
}

void SenderEnd::require_streams() const {
  if (join_.streams) return;
  fail(Code::unsupported,
       "this sender has joined through a daemon that has no streamed answers; upgrade the daemon, and ",
       "make a new sender");
}

void SenderEnd::fail_no_answer_yet() const {
  fail(Code::timeout, "timed out: no answer has come on channel ", quote(join_.channel));
}

void SenderEnd::fail_to_send(Locked lock, const OutgoingMessage& message) const {
  const auto receivers =
      std::ranges::count_if(links_(lock), [&](const auto& link) { return reaches(lock, *link, message); });
  if (receivers < min_receivers_) {
    fail(Code::timeout, "timed out: channel ", quote(join_.channel), " has ", receivers, " of the ", min_receivers_,
         " receivers that min_receivers asks for");
  }
  fail(Code::timeout, "timed out: a receiver on channel ", quote(join_.channel),
       " is full; tensorctl channels shows which");
}

void SenderEnd::fail_unanswered(const Answer& answer) const {
  if (answer.reached == 0) {
    fail(Code::unavailable, "the request reached no receiver on channel ", quote(join_.channel),
         "; give the sender min_receivers=1 to wait for one");
  }
  fail(Code::unavailable, "the request on channel ", quote(join_.channel), " gets no ",
       answer.parts_read != 0 ? "more of its answer" : "answer", ": its receiver has dropped it or has ended");
}

}  // namespace tensord::detail
