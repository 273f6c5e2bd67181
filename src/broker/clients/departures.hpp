#pragma once

#include "broker/channels/channels.hpp"
#include "broker/objects/names.hpp"
#include "broker/objects/tickets.hpp"
#include "broker/pools/segments.hpp"

namespace tensord::broker {

// Ends all that a client had, however it ended: its waits, elections, channel ends, locks and holds. What it has put,
// shared or sent stays.
class Departures {
 public:
  Departures(Context& context, const Access& access, Segments& segments, Holds& holds, Names& names, Tickets& tickets,
             Channels& channels)
      : context_(context),
        access_(access),
        segments_(segments),
        holds_(holds),
        names_(names),
        tickets_(tickets),
        channels_(channels) {}

  void remove(ClientId client);

 private:
  void end_hold(ClientId client, const Hold& hold);
  void keep_cache_counters_of(ClientId client);

  Context& context_;
  const Access& access_;
  Segments& segments_;
  Holds& holds_;
  Names& names_;
  Tickets& tickets_;
  Channels& channels_;
};

}  // namespace tensord::broker
