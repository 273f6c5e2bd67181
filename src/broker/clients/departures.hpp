#pragma once

#include "broker/allocation/pins.hpp"
#include "broker/channels/channels.hpp"
#include "broker/objects/name_editor.hpp"
#include "broker/objects/tickets.hpp"
#include "broker/pools/segments.hpp"
#include "broker/reports/watches.hpp"

namespace tensord::broker {

// Ends all that a client had, however it ended: its waits, watches, elections, channel ends, locks and holds. What it
// has put, shared or sent stays.
class Departures {
 public:
  Departures(Context& context, const Access& access, Segments& segments, Holds& holds, NameEditor& names,
             Tickets& tickets, Channels& channels, Watches& watches, Pins& pins)
      : context_(context),
        access_(access),
        segments_(segments),
        holds_(holds),
        names_(names),
        tickets_(tickets),
        channels_(channels),
        watches_(watches),
        pins_(pins) {}

  // Does a share of remove(). Returns false once the rest is no more than a share.
  bool end_some_holds(ClientId client);
  void remove(ClientId client);

 private:
  void end_all_but_holds(ClientId client);
  void end_hold(ClientId client, const Hold& hold);
  void keep_cache_counters_of(ClientId client);

  Context& context_;
  const Access& access_;
  Segments& segments_;
  Holds& holds_;
  NameEditor& names_;
  Tickets& tickets_;
  Channels& channels_;
  Watches& watches_;
  Pins& pins_;
  std::map<ClientId, std::size_t> next_slots_;  // Of those whose holds end in steps.
};

}  // namespace tensord::broker
