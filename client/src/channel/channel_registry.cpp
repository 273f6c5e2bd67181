#include "channel/channel_registry.hpp"

#include <algorithm>

#include "base/at_exit.hpp"
#include "channel/channel_link.hpp"
#include "channel/end.hpp"
#include "session/session.hpp"
#include "threads/fork_exclusion.hpp"

namespace tensord::detail {

void ChannelRegistry::add_end(Locked /*lock*/, std::weak_ptr<End> end) {
  std::erase_if(ends_, [](const std::weak_ptr<End>& any) { return any.expired(); });
  ends_.push_back(std::move(end));
}

bool ChannelRegistry::end_taken(Lock& lock) const {
  if (std::ranges::all_of(links_, [](const auto& link) { return link->group().empty(); })) return false;
  const std::vector<std::weak_ptr<End>> ends = ends_;
  const Unlocked unlocked(lock);
  for (const std::weak_ptr<End>& weak : ends) {
    if (const auto end = weak.lock()) end->end_taken();
  }
  return true;
}

bool ChannelRegistry::sweep(Locked lock) noexcept {
  if (links_.empty()) return false;
  for (const auto& link : links_) link->lender.sweep(lock);
  if (any_detached_) remove_finished(lock);
  return true;
}

void ChannelRegistry::remove_finished(Locked lock) noexcept {
  std::erase_if(links_, [&](const auto& link) {
    return link->detached(lock) && link->lender.idle(lock) && link->borrower.idle(lock);
  });
  any_detached_ = std::ranges::any_of(links_, [&](const auto& link) { return link->detached(lock); });
}

void ChannelRegistry::sweep_for_relays(Locked lock) noexcept {
  const auto has_relayed = [&](const auto& link) { return link->borrower.has_relayed(lock); };
  if (any_detached_ || std::ranges::any_of(links_, has_relayed)) sweep(lock);
}

void ChannelRegistry::forget_segment(Locked lock, std::uint64_t segment) noexcept {
  for (const auto& link : links_) link->borrower.forget_buffers(lock, segment);
}

void ChannelRegistry::note_departed([[maybe_unused]] Locked lock, ChannelLink& link) {
  assert(link.detached(lock));
  any_detached_ = true;
  departed_.push_back(link.weak_from_this());
}

void ChannelRegistry::free_departed(Lock& lock) {
  while (!departed_.empty()) {
    const std::shared_ptr<ChannelLink> link = departed_.back().lock();
    departed_.pop_back();
    if (!link || link->borrower.idle(lock) || link->session().lost()) continue;
    AtExit try_again([&, forks = fork_depth.load()] {
      if (forks == fork_depth) note_departed(lock, *link);
    });
    try {
      link->borrower.trade_loans_for_holds(lock);
    } catch (const Error& error) {
      // After a refusal, as at the limit on holds, the loans are as good as before.
      if (error.code() != Code::out_of_memory && error.code() != Code::permission_denied) throw;
    }
    try_again.dismiss();
  }
  sweep(lock);
}

void ChannelRegistry::abandon_in_child(Locked lock) noexcept {
  for (const auto& link : links_) link->borrower.abandon_in_child(lock);
  // The parent's ends and what they have lent stay where they are: threads that the child lacks may have been in them.
  for (auto& link : links_) std::ignore = new (std::nothrow) std::shared_ptr(std::move(link));
  links_.clear();
  departed_.clear();
  ends_.clear();
}

}  // namespace tensord::detail
