#pragma once

#include <map>

#include "daemon/io/event_loop.hpp"

namespace tensord::daemon {

// Whether the other end of a Unix socket has read, or thrown away, all that was sent to it.
bool all_read(int socket);

// Calls back whenever the other end of a socket has read something. A Watch cannot tell: to it, a socket with a few
// unread bytes is writable all along. Asio cannot either, since each of its waits starts by looking at the present
// state. So the edges come from an epoll instance of its own, which the loop watches.
class ReaderWatch {
 public:
  explicit ReaderWatch(EventLoop& loop);

  // The first callback comes at once. Adding a socket again changes nothing. Returns false if it cannot be watched.
  [[nodiscard]] bool add(int socket, Task callback);
  void remove(int socket);

 private:
  void on_events();

  Fd epoll_;
  Watch watch_;
  std::map<int, Task> callbacks_;
};

}  // namespace tensord::daemon
