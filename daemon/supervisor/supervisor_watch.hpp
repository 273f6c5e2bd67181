#pragma once

#include <optional>

#include "daemon/io/event_loop.hpp"
#include "daemon/supervisor/supervisor.hpp"

namespace tensord::daemon {

// The part of talking to the supervisor that needs the loop: it sends the watchdog's heartbeats, and passes on what
// waits for a keeper that has fallen behind. For the loop's thread.
class SupervisorWatch {
 public:
  SupervisorWatch(EventLoop& loop, Supervisor& supervisor);

  // Says that the daemon serves, and starts the heartbeats.
  void announce_readiness();
  // Call it after anything may have been sent. If the keeper has not taken all, the rest follows when it has room.
  void follow_up();

 private:
  void beat();
  void on_room_at_keeper();

  Supervisor& supervisor_;
  Alarm heartbeat_;
  std::optional<Watch> keeper_watch_;
};

}  // namespace tensord::daemon
