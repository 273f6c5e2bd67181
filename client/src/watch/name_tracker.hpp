#pragma once

#include <tensord/watch.hpp>

#include <deque>

#include "base/time.hpp"
#include "wire/messages.hpp"

namespace tensord::detail {

// Turns the daemon's replies into a watch's events, and says what to ask next. It does no I/O and has no lock.
//
// It remembers each name's revision, and an event is where a reply differs from that. So it does not matter whether a
// change shows in a listing, among the changes or in both, and a watch that the daemon has lost just lists again.
class NameTracker {
 public:
  explicit NameTracker(std::string prefix);

  [[nodiscard]] wire::Call next_request(Nanos timeout) const;
  // Each takes the reply to that. The second returns whether the daemon had nothing further to tell.
  void take(wire::Names page);
  bool take(wire::NameChanges reply);
  // How many replies it has taken.
  [[nodiscard]] std::uint64_t replies() const { return replies_; }
  // The daemon's number for it.
  [[nodiscard]] std::uint64_t number() const { return number_; }

  // The last of a page waits for the next page, which may be empty: synced() must turn true with the last event.
  [[nodiscard]] bool has_event() const { return events_.size() > (has_listed_ ? 0U : 1U); }
  NameEvent take_event();
  [[nodiscard]] bool synced() const { return has_listed_ && left_of_first_listing_ == 0; }

 private:
  enum class Phase { beginning, listing, following };
  using Revisions = std::map<std::string, std::uint64_t>;

  void note(std::string name, std::uint64_t revision);
  Revisions::iterator note_removal(Revisions::iterator known);

  const std::string prefix_;
  Phase phase_ = Phase::beginning;
  std::uint64_t number_;
  std::uint64_t position_ = 0;
  std::string listed_up_to_;
  std::uint64_t replies_ = 0;

  Revisions revisions_;  // As they are after all the events.
  std::deque<NameEvent> events_;
  bool has_listed_ = false;
  std::size_t left_of_first_listing_ = 0;
};

}  // namespace tensord::detail
