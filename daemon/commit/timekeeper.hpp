#pragma once

#include "broker/broker.hpp"
#include "daemon/io/event_loop.hpp"

namespace tensord::daemon {

// The broker has no clock. This tells it the time whenever one of its deadlines has come, and stops the loop when the
// daemon has been idle for long enough. For the loop's thread.
class Timekeeper {
 public:
  // The daemon is idle while it has no client, no ticket, and no name that would be lost. `idle_exit` may be kNever. A
  // deadline is an event of the broker's, and `carry_out` follows it.
  Timekeeper(EventLoop& loop, broker::Broker& broker, Nanos idle_exit, Task carry_out);

  void after_event();

 private:
  void on_alarm();

  EventLoop& loop_;
  broker::Broker& broker_;
  Nanos idle_exit_;
  Task carry_out_;
  Nanos idle_since_ = monotonic_now();  // kNever while it is not idle.
  Alarm alarm_;
};

}  // namespace tensord::daemon
