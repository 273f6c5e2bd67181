#include "broker/reports/name_feed.hpp"

namespace tensord::broker {
namespace {

// Two nodes and a bucket.
constexpr std::uint64_t kFeedEntryBytes = 160;

}  // namespace

void NameFeed::add(const std::string& name) {
  ++end_;
  if (const auto known = positions_.find(name); known != positions_.end()) {
    // The node keeps its string where it is.
    auto entry = names_.extract(std::exchange(known->second, end_));
    entry.key() = end_;
    names_.insert(names_.end(), std::move(entry));
    return;
  }
  positions_.emplace(names_.emplace_hint(names_.end(), end_, name)->second, end_);
  bytes_ += kFeedEntryBytes + name.size();
}

void NameFeed::advance(WatchKey watch, std::uint64_t from, std::uint64_t to) {
  if (from == to) return;
  watches_.emplace(to, watch);
  leave(watch, from);
}

void NameFeed::leave(WatchKey watch, std::uint64_t position) {
  watches_.erase({position, watch});
  const std::uint64_t heard_by_all = watches_.empty() ? end_ : watches_.begin()->first;
  while (!names_.empty() && names_.begin()->first <= heard_by_all) {
    const std::string& name = names_.begin()->second;
    bytes_ -= kFeedEntryBytes + name.size();
    positions_.erase(name);
    names_.erase(names_.begin());
  }
  // A hash table does not shrink by itself.
  if (constexpr std::size_t kFewBuckets = 64; positions_.bucket_count() > kFewBuckets + 8 * positions_.size())
    positions_.rehash(0);
}

}  // namespace tensord::broker
