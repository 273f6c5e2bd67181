#pragma once

#include "channel/kept_messages.hpp"
#include "channel/open_requests.hpp"

namespace tensord::detail {

// A sender's side of one group. It gives each message to the member with the least work, and keeps it until that
// member has taken it, or has answered if it may be retried. What a member leaves behind goes to the others, before
// anything new. tests/model/group.pml is its model.
class WorkQueue {
 public:
  WorkQueue(std::string name, KeptMessages& kept, OpenRequests& requests)
      : name_(std::move(name)), kept_(kept), requests_(requests) {}

  [[nodiscard]] const std::string& name() const { return name_; }
  [[nodiscard]] bool is_over(Locked /*lock*/) const { return members_.empty() && backlog_.empty(); }
  [[nodiscard]] bool has_backlog(Locked /*lock*/) const { return !backlog_.empty(); }
  // Does nothing if it is a member already.
  void add_member(Locked lock, const std::shared_ptr<ChannelLink>& link);
  // Takes back what a member that has left had not finished, once its replies have been collected. Does nothing for
  // another link.
  [[gnu::noinline]] void remove_member(Locked lock, const ChannelLink& link);
  // The same for the links that the end has let go of.
  void remove_detached(Locked lock);
  // Takes back a request that a member has dropped, as one does that dies of an exception. False if it may not be
  // retried.
  bool retry(Locked lock, const ChannelLink& link, std::uint64_t sequence);

  // Chooses a member for a new message. False if the message must wait.
  [[nodiscard]] bool choose(Locked lock, const Lendable& message, bool asks);
  // After choose(). False if no member may have it.
  bool give(Locked lock, const Lendable& message, bool wants_parts, std::uint32_t retries);
  void wake_chosen(Locked lock) const {
    if (chosen_ != nullptr) chosen_->link->ring(lock, shared::kForMessage);
  }
  // Gives out what was taken back, as far as there is room. Without a member it is given up, unless `awaits_members`.
  [[gnu::noinline]] void give_backlog(Locked lock, bool awaits_members);

  // Each ends the kept messages that will not be needed. The first is for after sending, and spares the newest.
  void end_earlier(Locked lock);
  void end_taken(Locked lock);
  void end_all(Locked lock);

 private:
  struct Member {
    std::shared_ptr<ChannelLink> link;
    KeptMessages::List given;  // By position.
    std::uint64_t last_turn = 0;
  };

  [[nodiscard]] std::vector<Member>::iterator member_of(const ChannelLink& link);
  [[nodiscard]] bool any_may_have(Locked lock, const Lendable& message) const;
  [[nodiscard]] Member* least_loaded(Locked lock, const Lendable& message, bool asks);
  void lend(Locked lock, Member& member, const Lendable& message, bool wants_parts);
  void take_back(Locked lock, Member& member);
  void sort_backlog();
  void end_taken_by(Locked lock, Member& member);
  void publish_backlog(Locked lock) const;

  const std::string name_;
  KeptMessages& kept_;
  OpenRequests& requests_;
  std::vector<Member> members_;
  Member* chosen_ = nullptr;
  KeptMessages::List backlog_;  // By sequence.
  std::uint64_t turns_ = 0;
};

}  // namespace tensord::detail
