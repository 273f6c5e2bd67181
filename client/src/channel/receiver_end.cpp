#include "channel/receiver_end.hpp"

#include <algorithm>

#include "base/text.hpp"
#include "channel/question.hpp"

namespace tensord::detail {

ReceiverEnd::ReceiverEnd(ClientState& client, std::string_view channel, const ReceiverOptions& options,
                         const Group& group)
    : End(client,
          {.channel = std::string(channel),
           .receiver = true,
           .latest = options.policy == Policy::latest,
           .depth = options.depth.value_or(options.policy == Policy::latest ? 1 : 8),
           .group = group.name},
          options.spin),
      until_closed_(options.until_closed),
      load_(reinterpret_cast<shared::MemberLoad*>(load_memory_.data())) {}

bool ReceiverEnd::receive_at_once(Message& message) {
  const auto lock = session().guard();
  if (!is_current(lock) || sleeper().has_descriptor(lock)) return false;
  load_.come_back(lock);
  return take_known(lock, message);
}

[[gnu::flatten]] void ReceiverEnd::receive(Message& message, Nanos timeout, bool adds_to_batch) {
  const Call call(*this, timeout, kGrace);
  Lock lock = enter();
  if (!adds_to_batch) load_.come_back(lock);
  Taken taken;
  const auto take = [&] { return take_known(lock, message) || take_next(lock, taken); };
  while (true) {
    const bool arrived = wait(lock, timeout, shared::kForMessage, take);
    if (sleeper().has_descriptor(lock)) update_descriptor(lock);
    if (!arrived || message || open_taken(lock, taken, message)) return;
  }
}

bool ReceiverEnd::take_known(Locked lock, Message& message) {
  if (links_(lock).empty() || !unopened_(lock).empty()) return false;
  const std::size_t turn = turn_(lock) < links_(lock).size() ? turn_(lock) : 0;
  ChannelLink& link = *links_(lock)[turn];
  TensorState& tensor = TensorAccess::raw(TensorAccess::tensor_of(ChannelAccess::value_of(message)));
  std::uint64_t sequence = 0;
  if (link.closed(lock) || !link.borrower.take_known(lock, tensor, sequence)) return false;
  turn_(lock) = turn + 1;
  load_.count_taken(lock, false);
  ChannelAccess::mark_present(message, sequence);
  return true;
}

bool ReceiverEnd::take_next(Lock& lock, Taken& taken) {
  if (!unopened_(lock).empty()) {
    taken = unopened_(lock).front();
    unopened_(lock).erase(unopened_(lock).begin());
    return true;
  }
  for (std::size_t left = links_(lock).size(); left > 0 && !links_(lock).empty(); --left) {
    if (turn_(lock) >= links_(lock).size()) turn_(lock) = 0;
    ChannelLink& link = *links_(lock)[turn_(lock)];
    const Borrower::Arrival arrival = link.borrower.take(lock, taken.envelope);
    if (arrival == Borrower::Arrival::message && taken.envelope.has_loan()) {
      taken.link = &link;
      load_.count_taken(lock, taken.envelope.has(Envelope::kRequest));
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
  load_.correct(lock, links_.listings(lock));
  if (finished(lock)) fail(Code::closed, "all senders of channel ", quote(join_.channel), " have gone");
  return false;
}

bool ReceiverEnd::open_taken(Lock& lock, Taken& taken, Message& message) {
  auto link = taken.envelope.has(Envelope::kRequest) ? taken.link->shared_from_this() : nullptr;
  // A request that cannot be opened is declined as its question goes, which takes the lock.
  const auto question = [&] { return std::make_shared<Question>(shared_from_this(), link, taken.envelope); };
  try {
    if (!open(lock, taken, message)) {
      if (link) load_.count_answered(lock);
      return false;
    }
  } catch (...) {
    if (taken.link != nullptr) unopened_(lock).insert(unopened_(lock).begin(), taken);
    if (lock) lock.unlock();
    if (link && taken.link == nullptr) question();
    throw;
  }
  if (link) ChannelAccess::ask(message, question());
  return true;
}

void ReceiverEnd::update_descriptor(Locked lock) {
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

std::uint64_t ReceiverEnd::dropped() {
  const Lock lock = closed_ && !left_behind() ? session_->lock() : enter();
  return links_.missed(lock);
}

int ReceiverEnd::descriptor() {
  const Lock lock = enter_at_once();
  const int descriptor = sleeper().descriptor(lock);
  raised_(lock) = false;
  update_descriptor(lock);
  return descriptor;
}

void ReceiverEnd::fail_nothing_came() const {
  fail(Code::timeout, "timed out: no message has come on channel ", quote(join_.channel));
}

}  // namespace tensord::detail
