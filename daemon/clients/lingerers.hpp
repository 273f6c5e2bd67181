#pragma once

#include <algorithm>
#include <map>
#include <set>
#include <vector>

#include "broker/state/records.hpp"

namespace tensord::daemon {

// When to look at the clients that have closed their lifeline but still lock their ledger. No event tells when such a
// lock goes. Most are processes in the middle of dying, whose lock follows at once, so the looks begin close together.
class Lingerers {
 public:
  void add(broker::ClientId client, Nanos now) {
    const Nanos since = since_.try_emplace(client, now).first->second;
    looks_.emplace(now + std::clamp(now - since, 100 * kMicrosecond, kSecond), client);
    if (now - since < kRecent) recent_.insert(client);
  }
  void remove(broker::ClientId client) {
    since_.erase(client);
    recent_.erase(client);
  }

  [[nodiscard]] Nanos next_look() const { return looks_.empty() ? kNever : looks_.begin()->first; }
  // Add each again that still lingers.
  std::vector<broker::ClientId> take_due(Nanos now) {
    std::vector<broker::ClientId> due;
    while (next_look() <= now) {
      const broker::ClientId client = looks_.extract(looks_.begin()).value().second;
      recent_.erase(client);
      if (since_.contains(client)) due.push_back(client);
    }
    return due;
  }
  // Whoever has seen one of these die expects its holds to be gone, so they are looked at before each request too.
  [[nodiscard]] const std::set<broker::ClientId>& recent() const { return recent_; }

 private:
  static constexpr Nanos kRecent = 200 * kMillisecond;

  std::map<broker::ClientId, Nanos> since_;
  std::set<std::pair<Nanos, broker::ClientId>> looks_;
  std::set<broker::ClientId> recent_;
};

}  // namespace tensord::daemon
