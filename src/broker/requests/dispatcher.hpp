#pragma once

#include <tuple>

#include "broker/allocation/fetch_room.hpp"
#include "broker/allocation/imports.hpp"
#include "broker/allocation/pins.hpp"
#include "broker/lifetime/borrowing.hpp"
#include "broker/objects/batches.hpp"
#include "broker/objects/gradients.hpp"
#include "broker/objects/tickets.hpp"
#include "broker/reports/name_report.hpp"
#include "broker/reports/status_report.hpp"
#include "broker/reports/watches.hpp"
#include "broker/requests/cancellation.hpp"
#include "broker/requests/once_only.hpp"

namespace tensord::broker {

// The parts that serve requests. A request that has a reply needs `Outcome serve(Call&, const Request&)` in exactly one
// of them, and a one-way request `void serve(ClientId, const Request&)`. Otherwise dispatcher.cpp does not compile.
using Handlers = std::tuple<Holds&, Ownership&, Borrowing&, Names&, NameEditor&, Batches&, Tickets&, Gradients&,
                            Channels&, Reclaimer&, NameReport&, HolderReport&, PoolReport&, ChannelReport&,
                            StatusReport&, Allocator&, Imports&, Pins&, Cancellation&, Watches&>;

// Brings each request to its handler. A call is then answered, parked or deferred, and a handler's Error is its answer.
class Dispatcher {
 public:
  Dispatcher(Context& context, OnceOnly& once_only, FetchRoom& fetch_room, Handlers handlers)
      : context_(context), once_only_(once_only), fetch_room_(fetch_room), handlers_(std::move(handlers)) {}

  // A retry of a call that has its answer, or is waiting, does not reach the handler.
  void receive(ClientId client, wire::Request&& request);
  // Serves the oldest parked call that was woken or whose time has come. Returns whether there was one.
  bool serve_next_due();

 private:
  void run(Call&& call);

  Context& context_;
  OnceOnly& once_only_;
  FetchRoom& fetch_room_;
  Handlers handlers_;
};

}  // namespace tensord::broker
