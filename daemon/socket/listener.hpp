#pragma once

#include <string>

#include "daemon/supervisor/supervisor.hpp"

namespace tensord::daemon {

// The listening socket, and the lock beside it that makes this the only daemon there. Both go when it is destroyed.
//
// Since files can be deleted, it also claims the path by a name in the abstract namespace of sockets. That keeps out
// the daemons of the same user, in the same container, until the socket is back.
class Listener {
 public:
  // Replaces a stale socket. Throws `already_exists` if another daemon serves the path.
  explicit Listener(const std::string& path);
  // One that is the supervisor's, and stays.
  Listener(Fd socket, Supervisor& supervisor);
  Listener(const Listener&) = delete;
  Listener& operator=(const Listener&) = delete;
  ~Listener();

  // From now on it is the supervisor's, so that clients can connect between two daemons.
  void leave_with(const Supervisor& supervisor);

  [[nodiscard]] int fd() const { return socket_.get(); }
  [[nodiscard]] const std::string& path() const { return path_; }
  // Text that no other running daemon has, and that a successor has too if this daemon is killed.
  [[nodiscard]] std::string identity() const;

 private:
  bool claim();
  void lock();

  std::string path_;
  std::string lock_path_;
  Fd claim_;
  Fd lock_;
  Fd socket_;
  bool stays_ = false;
};

// Whether a socket that is open has this path. It makes no connection.
bool is_bound(const std::string& path);
// Throws if the path is a socket that is bound, or another kind of file.
void remove_stale_socket(const std::string& path);

}  // namespace tensord::daemon
