#pragma once

#include "broker/channels/channels.hpp"
#include "broker/clients/inheritance.hpp"
#include "broker/objects/gradients.hpp"
#include "broker/objects/names.hpp"
#include "broker/objects/tickets.hpp"
#include "broker/pools/segments.hpp"
#include "broker/recovered_resources.hpp"

namespace tensord::broker {

// Takes over from the previous daemon, and makes the journal's state agree with the shared memory again.
//
// That daemon may have been killed in the middle of an event. The event's records are lost, and no answer to it has
// left, but the ledger words that it had changed stay changed:
//   - A grant is a word that its client never heard of. The slot's next grant overwrites it.
//   - An ended hold reads as gone. It ends again here, and so does a release whose entry in the ring has been taken.
//   - A flag that was set only costs a message. kElsewhere may have been cleared, and is set again here.
// A change that cannot be undone in this way must wait for Broker::publish().
class Recovery {
 public:
  Recovery(Context& context, const Access& access, Segments& segments, const LinkMemory& memory, Holds& holds,
           Loans& loans, Names& names, Tickets& tickets, Gradients& gradients, Leftovers& leftovers, Channels& channels,
           Fetches& fetches, Inheritance& inheritance)
      : context_(context),
        access_(access),
        segments_(segments),
        memory_(memory),
        holds_(holds),
        loans_(loans),
        names_(names),
        tickets_(tickets),
        gradients_(gradients),
        leftovers_(leftovers),
        channels_(channels),
        fetches_(fetches),
        inheritance_(inheritance) {}

  void restore(State state, const RecoveredResources& resources);
  // Follows, once unheld buffers have been freed: retires the empty segments that cannot be used, and ages the others.
  void sort_empty_segments(const std::set<SegmentId>& lost);

 private:
  void end_work_in_memory();
  void reconcile_holds(ClientId client);
  void reconcile_loans();
  void remove_values_in(const std::set<SegmentId>& lost);

  Context& context_;
  const Access& access_;
  Segments& segments_;
  const LinkMemory& memory_;
  Holds& holds_;
  Loans& loans_;
  Names& names_;
  Tickets& tickets_;
  Gradients& gradients_;
  Leftovers& leftovers_;
  Channels& channels_;
  Fetches& fetches_;
  Inheritance& inheritance_;
};

}  // namespace tensord::broker
