#pragma once

#include <memory>
#include <span>
#include <vector>

#include "channel/line_hints.hpp"
#include "threads/session_lock.hpp"

namespace tensord::detail {

class ChannelLink;
class End;

// A session's channel ends and links. It keeps a link after its end has let go, until no loan is left on it.
class ChannelRegistry {
 public:
  void add_end(Locked lock, std::weak_ptr<End> end);
  // For closing them, which needs the lock to be free.
  [[nodiscard]] std::vector<std::weak_ptr<End>> take_ends(Locked /*lock*/) { return std::exchange(ends_, {}); }

  // Has each sender let go of the messages that it has kept for a group, and that have been taken. False if there
  // is no group.
  bool end_taken(Lock& lock) const;

  void add_link(Locked /*lock*/, std::shared_ptr<ChannelLink> link) { links_.push_back(std::move(link)); }
  [[nodiscard]] const std::vector<std::shared_ptr<ChannelLink>>& links(Locked /*lock*/) const { return links_; }
  // Takes back the loans that have been returned. False if there is no link to look at.
  bool sweep(Locked lock) noexcept;
  // The same, only if that may end a loan to this session. Looking at a loan slows its borrower.
  [[gnu::noinline]] void sweep_for_relays(Locked lock) noexcept;
  void forget_segment(Locked lock, std::uint64_t segment) noexcept;

  // A link has departed when its end has let go of it. A message that the program keeps would keep that link, here and
  // in the daemon, so the next call on any channel trades the message's loan for holds.
  void note_departed(Locked lock, ChannelLink& link);
  [[nodiscard]] bool has_departed(Locked /*lock*/) const { return !departed_.empty(); }
  // If it throws, the next call goes on where it stopped.
  [[gnu::noinline]] void free_departed(Lock& lock);

  [[nodiscard]] LineHints& hints() { return hints_; }

  void abandon_in_child(Locked lock) noexcept;

 private:
  [[gnu::noinline]] void remove_finished(Locked lock) noexcept;

  std::vector<std::weak_ptr<End>> ends_;
  std::vector<std::shared_ptr<ChannelLink>> links_;
  std::vector<std::weak_ptr<ChannelLink>> departed_;
  bool any_detached_ = false;  // Among the links.
  LineHints hints_;
};

}  // namespace tensord::detail
