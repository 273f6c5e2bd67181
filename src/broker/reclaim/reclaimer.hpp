#pragma once

#include <optional>
#include <set>

#include "broker/policy/access.hpp"
#include "broker/reclaim/collector.hpp"

namespace tensord::broker {

// Takes back memory that nobody uses, from clients' caches and from the pools: for an allocation, for a Trim, with age,
// or under a new config. It needs no client to be awake, and never ends a hold that is in use.
class Reclaimer {
 public:
  Reclaimer(Context& context, const Access& access, Segments& segments, Holds& holds, Loans& loans,
            Collector& collector)
      : context_(context), access_(access), segments_(segments), holds_(holds), loans_(loans), collector_(collector) {}

  Outcome serve(Call& call, const wire::Trim& trim);

  // For a call that lacks room. The holds that remain are watched, so the call hears of their release.
  void take_back_cached(Call& call, PoolId pool, Sweep sweep);
  // Takes back what has not been used since the previous aging. Call it when Segments::next_aging() has come. With
  // many holds it does only a part, and that time stays as it is.
  void age();
  // Takes back the caches of clients that may no longer write, and the empty segments of pools that have shrunk.
  void enforce_settings();

 private:
  struct Aging {
    std::set<SegmentId> recent;
    // The next hold.
    ClientId client = 0;
    std::size_t slot = 0;
    bool holds_remain = false;
    std::uint64_t asked_for = 0;  // Segments::agings_asked_for() after the last part.
  };

  // Says whether it has come to the end.
  bool age_some_holds(Aging& aging);
  // Says whether the hold needs another aging.
  bool age_hold(ClientId client, HoldId hold);

  Context& context_;
  const Access& access_;
  Segments& segments_;
  Holds& holds_;
  Loans& loans_;
  Collector& collector_;
  std::optional<Aging> aging_;
};

}  // namespace tensord::broker
