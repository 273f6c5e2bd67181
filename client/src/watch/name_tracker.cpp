#include "watch/name_tracker.hpp"

#include <atomic>
#include <utility>

namespace tensord::detail {
namespace {

std::uint64_t new_watch_number() {
  static std::atomic<std::uint64_t> last = 0;
  return ++last;
}

}  // namespace

NameTracker::NameTracker(std::string prefix) : prefix_(std::move(prefix)), number_(new_watch_number()) {}

wire::Call NameTracker::next_request(Nanos timeout) const {
  if (phase_ == Phase::beginning) return wire::Watch{.watch = number_, .prefix = prefix_};
  if (phase_ == Phase::listing) return wire::ListNames{prefix_, listed_up_to_};
  return wire::Watch{.watch = number_, .position = position_, .timeout = timeout};
}

void NameTracker::take(wire::Names page) {
  ++replies_;
  // The page has all that exists from there up to `next`.
  auto known = revisions_.upper_bound(listed_up_to_);
  for (wire::NameRecord& record : page.names) {
    while (known != revisions_.end() && known->first < record.name) known = note_removal(known);
    if (known != revisions_.end() && known->first == record.name) ++known;
    note(std::move(record.name), record.revision);
  }
  while (known != revisions_.end() && (page.next.empty() || known->first <= page.next)) known = note_removal(known);

  listed_up_to_ = std::move(page.next);
  if (!listed_up_to_.empty()) return;
  phase_ = Phase::following;
  if (!std::exchange(has_listed_, true)) left_of_first_listing_ = events_.size();
}

bool NameTracker::take(wire::NameChanges reply) {
  ++replies_;
  position_ = reply.position;
  if (position_ == 0) {
    // With the old number, a request that another thread still has under way could pass for one of the new watch.
    number_ = new_watch_number();
    phase_ = Phase::beginning;
    return false;
  }
  if (phase_ == Phase::beginning) {
    phase_ = Phase::listing;
    return false;
  }
  for (wire::NameChange& change : reply.changes) {
    if (change.revision != 0) {
      note(std::move(change.name), change.revision);
    } else if (const auto known = revisions_.find(change.name); known != revisions_.end()) {
      note_removal(known);
    }
  }
  return !reply.more;
}

NameEvent NameTracker::take_event() {
  NameEvent event = std::move(events_.front());
  events_.pop_front();
  if (left_of_first_listing_ != 0) --left_of_first_listing_;
  return event;
}

void NameTracker::note(std::string name, std::uint64_t revision) {
  if (std::exchange(revisions_[name], revision) != revision) events_.push_back({std::move(name), revision});
}

NameTracker::Revisions::iterator NameTracker::note_removal(Revisions::iterator known) {
  events_.push_back({known->first, known->second, true});
  return revisions_.erase(known);
}

}  // namespace tensord::detail
