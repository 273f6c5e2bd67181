#pragma once

#include <map>
#include <set>
#include <string_view>
#include <unordered_map>

#include "broker/state/records.hpp"

namespace tensord::broker {

// A client, and its own number for one of its watches.
using WatchKey = std::pair<ClientId, std::uint64_t>;

// The names that have changed and that some of a group of watches has yet to hear of, in the order of their latest
// changes. Each name is in it once, so a watch that is slow skips revisions. A watch at a position has heard of all up
// to and including that. No position is 0.
class NameFeed {
 public:
  NameFeed() = default;
  NameFeed(const NameFeed&) = delete;
  NameFeed& operator=(const NameFeed&) = delete;

  void add(const std::string& name);
  // At the end.
  void join(WatchKey watch) { watches_.emplace(end_, watch); }
  void advance(WatchKey watch, std::uint64_t from, std::uint64_t to);
  void leave(WatchKey watch, std::uint64_t position);

  [[nodiscard]] std::uint64_t end() const { return end_; }
  // By position.
  [[nodiscard]] const std::map<std::uint64_t, std::string>& names() const { return names_; }
  // About what its names cost the daemon.
  [[nodiscard]] std::uint64_t bytes() const { return bytes_; }
  // With their positions, the slowest first.
  [[nodiscard]] const std::set<std::pair<std::uint64_t, WatchKey>>& watches() const { return watches_; }

 private:
  std::uint64_t end_ = 1;
  std::map<std::uint64_t, std::string> names_;
  std::unordered_map<std::string_view, std::uint64_t> positions_;  // Its keys lie in `names_`.
  std::set<std::pair<std::uint64_t, WatchKey>> watches_;
  std::uint64_t bytes_ = 0;
};

}  // namespace tensord::broker
