#pragma once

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
  // Takes back what has not been used since the previous aging. Call it when Segments::next_aging() has come.
  void age();
  // Takes back the caches of clients that may no longer write, and the empty segments of pools that have shrunk.
  void enforce_settings();

 private:
  Context& context_;
  const Access& access_;
  Segments& segments_;
  Holds& holds_;
  Loans& loans_;
  Collector& collector_;
};

}  // namespace tensord::broker
