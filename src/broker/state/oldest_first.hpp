#pragma once

#include <algorithm>

#include "broker/state/disk_state.hpp"

namespace tensord::broker {

// Goes through several users' names together, the least recently used first. They must not change meanwhile.
class OldestFirst {
 public:
  using Use = NamesByUse::value_type;

  // Only those that come after `after`.
  void add(const std::map<Uid, NamesByUse>& by_owner, const Use& after = {}) {
    for (const auto& [owner, names] : by_owner) {
      if (const auto first = names.upper_bound(after); first != names.end())
        rests_.push_back({owner, first, names.end()});
    }
  }
  void keep_only(Uid owner) {
    std::erase_if(rests_, [&](const Rest& rest) { return rest.owner != owner; });
  }

  // Null after the last.
  const Use* next() {
    if (rests_.empty()) return nullptr;
    const auto oldest =
        std::ranges::min_element(rests_, [](const Rest& a, const Rest& b) { return *a.next < *b.next; });
    const Use* use = &*oldest->next;
    if (++oldest->next == oldest->end) rests_.erase(oldest);
    return use;
  }

 private:
  struct Rest {
    Uid owner;
    NamesByUse::const_iterator next;
    NamesByUse::const_iterator end;
  };

  std::vector<Rest> rests_;
};

}  // namespace tensord::broker
