#pragma once

#include <optional>

#include "daemon/io/event_loop.hpp"
#include "daemon/socket/socket_place.hpp"

namespace tensord::daemon {

// Accepts connections, and puts a new socket in the place of one that has been deleted or moved. The first stays open
// beside it: it is the supervisor's, and a container may have it mounted.
class Entrance {
 public:
  // An Error from `on_connection` pauses it briefly. `on_restored` comes when the socket is back.
  Entrance(EventLoop& loop, const Listener& listener, const SocketPlace& place, Supervisor& supervisor,
           std::function<void(Fd)> on_connection, Task on_restored);

  void open();

 private:
  void accept(int listener, Watch& watch);
  void await_connections();
  void serve_replacement();
  void on_change();
  void check_place();
  void restore();
  bool watch_place();

  EventLoop& loop_;
  const SocketPlace& place_;
  Supervisor& supervisor_;
  std::function<void(Fd)> on_connection_;
  Task on_restored_;
  Watch first_watch_;
  Fd replacement_;
  std::optional<Watch> replacement_watch_;
  Alarm accept_again_;
  Fd changes_;
  std::optional<Watch> changes_watch_;
  Alarm check_again_;
  std::string last_problem_;
};

}  // namespace tensord::daemon
