#include "channel/work_queue.hpp"

#include <algorithm>

namespace tensord::detail {
namespace {

// A member that may not make the sender wait could only lose its share.
bool may_have(Locked lock, const ChannelLink& link, const Lendable& message) {
  return !link.closed(lock) && link.lender.may_read(lock, message) && link.lender.may_block(lock, message);
}

bool has_no_reply(Locked lock, ChannelLink& link, const KeptMessage& request) {
  const Unanswered::Entry* entry = link.unanswered(lock).find(request.envelope.sequence());
  return entry != nullptr && !entry->has_begun;
}

}  // namespace

void WorkQueue::add_member(Locked lock, const std::shared_ptr<ChannelLink>& link) {
  if (member_of(*link) != members_.end()) return;
  members_.push_back({link});
  publish_backlog(lock);
}

std::vector<WorkQueue::Member>::iterator WorkQueue::member_of(const ChannelLink& link) {
  return std::ranges::find(members_, &link, [](const Member& any) { return any.link.get(); });
}

void WorkQueue::remove_member(Locked lock, const ChannelLink& link) {
  const auto member = member_of(link);
  if (member == members_.end()) return;
  take_back(lock, *member);
  members_.erase(member);
  publish_backlog(lock);
}

void WorkQueue::remove_detached(Locked lock) {
  for (std::size_t index = members_.size(); index-- > 0;) {
    if (members_[index].link->detached(lock)) remove_member(lock, *members_[index].link);
  }
}

// The member has left, so what it has passed is final. After a cut it has not, and may take anything yet.
void WorkQueue::take_back(Locked lock, Member& member) {
  ChannelLink& link = *member.link;
  const std::uint64_t passed = link.lender.passed(lock);
  for (auto message = member.given.begin(); message != member.given.end();) {
    const bool is_taken = message->position <= passed;
    const bool is_wanted = message->is_request()
                               ? has_no_reply(lock, link, *message) && (!is_taken || message->retries_left > 0)
                               : !is_taken;
    if (!is_wanted || link.damaged(lock)) {
      message = kept_.end(lock, member.given, message);
      continue;
    }
    if (is_taken) --message->retries_left;
    link.unanswered(lock).remove(message->envelope.sequence());
    ++message;
  }
  backlog_.splice(backlog_.end(), member.given);
  sort_backlog();
}

bool WorkQueue::retry(Locked /*lock*/, const ChannelLink& link, std::uint64_t sequence) {
  const auto member = member_of(link);
  if (member == members_.end()) return false;
  const auto request =
      std::ranges::find(member->given, sequence, [](const KeptMessage& any) { return any.envelope.sequence(); });
  if (request == member->given.end() || request->retries_left == 0) return false;
  --request->retries_left;
  backlog_.splice(backlog_.end(), member->given, request);
  sort_backlog();
  return true;
}

void WorkQueue::sort_backlog() {
  backlog_.sort(
      [](const KeptMessage& a, const KeptMessage& b) { return a.envelope.sequence() < b.envelope.sequence(); });
}

bool WorkQueue::choose(Locked lock, const Lendable& message, bool asks) {
  chosen_ = backlog_.empty() ? least_loaded(lock, message, asks) : nullptr;
  return chosen_ != nullptr || !any_may_have(lock, message);
}

bool WorkQueue::give(Locked lock, const Lendable& message, bool wants_parts, std::uint32_t retries) {
  if (chosen_ == nullptr) return false;
  KeptMessage& kept = kept_.keep(lock, message, chosen_->given);
  lend(lock, *chosen_, message, wants_parts);
  kept.position = chosen_->link->lender.position(lock);
  kept.wants_parts = wants_parts;
  kept.retries_left = kept.is_request() ? retries : 0;
  return true;
}

void WorkQueue::give_backlog(Locked lock, bool awaits_members) {
  for (auto next = backlog_.begin(); next != backlog_.end();) {
    KeptMessage& message = *next;
    const std::uint64_t sequence = message.envelope.sequence();
    if (message.is_request() && !requests_.is_open(lock, sequence)) {
      next = kept_.end(lock, backlog_, next);
    } else if (Member* member = least_loaded(lock, message, message.is_request())) {
      member->given.splice(member->given.end(), backlog_, next++);
      // First, so that a message is never both counted as lost and received.
      publish_backlog(lock);
      lend(lock, *member, message, message.wants_parts);
      message.position = member->link->lender.position(lock);
      std::atomic_thread_fence(std::memory_order_seq_cst);
      member->link->ring(lock, shared::kForMessage);
    } else if (any_may_have(lock, message) || awaits_members) {
      break;
    } else {
      if (message.is_request()) requests_.give_up(lock, sequence);
      if (!members_.empty()) members_.front().link->lender.count_drop(lock);
      next = kept_.end(lock, backlog_, next);
    }
  }
  publish_backlog(lock);
}

// Asking what a member has taken costs it a cache line, and an answer says so too.
void WorkQueue::end_earlier(Locked lock) {
  for (Member& member : members_) {
    KeptMessages::List& given = member.given;
    const std::size_t newest = &member == chosen_ ? 1 : 0;
    while (given.size() > newest && given.front().is_request() && !has_no_reply(lock, *member.link, given.front()))
      kept_.end(lock, given, given.begin());
    if (given.size() > newest) end_taken_by(lock, member);
  }
}

void WorkQueue::end_taken(Locked lock) {
  for (Member& member : members_) end_taken_by(lock, member);
}

void WorkQueue::end_taken_by(Locked lock, Member& member) {
  const std::uint64_t passed = member.link->lender.passed(lock);
  for (auto message = member.given.begin(); message != member.given.end() && message->position <= passed;) {
    const bool may_be_retried = message->retries_left > 0 && has_no_reply(lock, *member.link, *message) &&
                                requests_.is_open(lock, message->envelope.sequence());
    message = may_be_retried ? std::next(message) : kept_.end(lock, member.given, message);
  }
}

void WorkQueue::end_all(Locked lock) {
  for (Member& member : members_) backlog_.splice(backlog_.end(), member.given);
  while (!backlog_.empty()) kept_.end(lock, backlog_, backlog_.begin());
}

bool WorkQueue::any_may_have(Locked lock, const Lendable& message) const {
  return std::ranges::any_of(members_, [&](const Member& member) { return may_have(lock, *member.link, message); });
}

// Among equals, one that has taken what it was given comes first, since the other may be stopped. Then they take turns.
WorkQueue::Member* WorkQueue::least_loaded(Locked lock, const Lendable& message, bool asks) {
  Member* best = nullptr;
  std::array<std::uint64_t, 3> least{};
  for (Member& member : members_) {
    ChannelLink& link = *member.link;
    if (!may_have(lock, link, message) || (asks && link.unanswered(lock).full()) ||
        !link.lender.has_room(lock, message.parts()))
      continue;
    if (members_.size() == 1) return &member;
    const std::uint64_t queued = link.lender.position(lock) - link.lender.passed(lock);
    const std::array rank{std::max(queued, link.load().outstanding()), queued, member.last_turn};
    if (best == nullptr || rank < least) std::tie(best, least) = std::pair(&member, rank);
  }
  return best;
}

void WorkQueue::lend(Locked lock, Member& member, const Lendable& message, bool wants_parts) {
  member.last_turn = ++turns_;
  member.link->load().given.fetch_add(1, std::memory_order_relaxed);
  if (message.envelope.has(Envelope::kRequest)) return OpenRequests::ask(lock, *member.link, message, wants_parts);
  member.link->lender.lend(lock, message);
}

// So that the daemon can count it as dropped if this sender goes.
void WorkQueue::publish_backlog(Locked lock) const {
  if (!members_.empty()) members_.front().link->lender.count_held_back(lock, backlog_.size());
}

}  // namespace tensord::detail
