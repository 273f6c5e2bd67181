#include "channel/open_requests.hpp"

#include <algorithm>

namespace tensord::detail {

void OpenRequests::open(Locked /*lock*/, std::uint64_t sequence, Answer& answer) {
  answer.sequence = sequence;
  open_[sequence] = &answer;
}

void OpenRequests::close(Locked lock, Answer& answer, const std::vector<std::shared_ptr<ChannelLink>>& links) noexcept {
  if (!answer.sequence) return;
  const std::uint64_t sequence = *std::exchange(answer.sequence, {});
  open_.erase(sequence);
  if (answer.may_answer > 0) {
    for (const auto& link : links) tell(lock, *link, sequence, shared::kCancelled);
  }
  for (; !answer.parts.empty(); answer.parts.pop_front()) {
    const Taken& part = answer.parts.front();
    part.link->borrower.count_unread_parts(lock, -1);
    part.link->borrower.discard(lock, part.envelope);
  }
  answer.source.reset();
  if (ChannelLink* link = std::exchange(answer.last.link, nullptr); link != nullptr && answer.last.envelope.has_loan())
    link->borrower.discard(lock, answer.last.envelope);
}

void OpenRequests::ask(Locked lock, ChannelLink& link, const Lendable& request, bool wants_parts) {
  const std::uint8_t slot = link.unanswered(lock).add(request.envelope.sequence());
  if (!link.streams()) return link.lender.lend(lock, request);
  link.request_word(slot).store(0, std::memory_order_relaxed);
  link.lender.lend(lock, request, Envelope::tag_of_request(slot, wants_parts));
}

bool OpenRequests::collect(Locked lock, ChannelLink& link, const std::function<bool(std::uint64_t)>& retry) {
  Taken taken{&link};
  while (!link.unanswered(lock).empty()) {
    const Borrower::Arrival arrival = link.borrower.take(lock, taken.envelope);
    if (arrival != Borrower::Arrival::message) return arrival == Borrower::Arrival::nothing;
    const Envelope& envelope = taken.envelope;
    Unanswered::Entry* entry = link.unanswered(lock).find(envelope.sequence());
    const bool is_part = envelope.reply() == Envelope::Reply::part;
    if (entry == nullptr || (is_part && !(link.streams() && envelope.has_loan()))) {
      link.borrower.discard(lock, envelope);
      return false;
    }
    if (is_part) {
      entry->has_begun = true;
      add_part(lock, taken);
      continue;
    }
    const bool declines = envelope.reply() == Envelope::Reply::whole && !envelope.has_loan();
    if (declines && !entry->has_begun && retry(envelope.sequence())) {
      link.unanswered(lock).remove(envelope.sequence());
      continue;
    }
    Answer* answer = settle(lock, link, envelope.sequence());
    if (answer != nullptr && !declines && answer->last.link == nullptr &&
        (!answer->source || answer->source.get() == &link)) {
      answer->last = taken;
    } else {
      link.borrower.discard(lock, envelope);
    }
  }
  return true;
}

bool OpenRequests::has_abandoned(Locked lock, ChannelLink& link) const {
  return link.streams() && std::ranges::any_of(link.unanswered(lock).entries(),
                                               [&](const auto& entry) { return !is_open(lock, entry.first); });
}

void OpenRequests::add_part(Locked lock, const Taken& part) {
  ChannelLink& link = *part.link;
  Answer* answer = find(part.envelope.sequence());
  const bool is_wanted = answer != nullptr && answer->wants_parts && answer->last.link == nullptr;
  if (is_wanted && !answer->source) answer->source = link.shared_from_this();
  if (is_wanted && answer->source.get() == &link) {
    answer->parts.push_back(part);
    return link.borrower.count_unread_parts(lock, +1);
  }
  link.borrower.discard(lock, part.envelope);
  tell(lock, link, part.envelope.sequence(), shared::kCancelled);
}

Taken OpenRequests::read_part(Locked lock, Answer& answer) {
  const Taken part = answer.parts.front();
  answer.parts.pop_front();
  part.link->borrower.count_unread_parts(lock, -1);
  tell(lock, *part.link, part.envelope.sequence(), 2 * ++answer.parts_read);
  return part;
}

void OpenRequests::put_part_back(Locked lock, Answer& answer, const Taken& part) {
  answer.parts.push_front(part);
  part.link->borrower.count_unread_parts(lock, +1);
  --answer.parts_read;
}

Answer* OpenRequests::settle(Locked lock, ChannelLink& link, std::uint64_t sequence) {
  Answer* answer = link.unanswered(lock).remove(sequence) ? find(sequence) : nullptr;
  if (answer == nullptr) return nullptr;
  assert(answer->may_answer > 0);
  --answer->may_answer;
  if (answer->source.get() == &link) answer->is_broken_off = true;
  return answer;
}

void OpenRequests::settle_all(Locked lock, ChannelLink& link) {
  while (!link.unanswered(lock).empty()) settle(lock, link, link.unanswered(lock).oldest());
}

void OpenRequests::give_up(Locked /*lock*/, std::uint64_t sequence) {
  if (Answer* answer = find(sequence)) --answer->may_answer;
}

Answer* OpenRequests::find(std::uint64_t sequence) const {
  const auto found = open_.find(sequence);
  return found == open_.end() ? nullptr : found->second;
}

void OpenRequests::tell(Locked lock, ChannelLink& link, std::uint64_t sequence, std::uint64_t word) noexcept {
  const Unanswered::Entry* entry =
      link.streams() && !link.closed(lock) ? link.unanswered(lock).find(sequence) : nullptr;
  if (entry == nullptr) return;
  link.request_word(entry->slot).store(word);
  link.borrower.announce(lock, {});
}

}  // namespace tensord::detail
