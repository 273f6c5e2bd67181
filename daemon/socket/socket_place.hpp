#pragma once

#include <sys/types.h>

#include <filesystem>
#include <vector>

#include "daemon/socket/listener.hpp"

namespace tensord::daemon {

// The socket's path as the first daemon found it, with the owner and mode of each folder, so that any later one can
// make it again and let in the same users.
//
// It is stored as words of text: the format, which is 1, the identity, and a user, a group and a mode for each part of
// the path. Later formats only add to the end of that.
class SocketPlace {
 public:
  SocketPlace(const Listener& listener, Supervisor& supervisor);

  // The first daemon's Listener::identity().
  [[nodiscard]] const std::string& identity() const { return identity_; }
  // From the outermost folder to the socket. Empty for a socket without a path.
  [[nodiscard]] std::vector<std::filesystem::path> paths() const;

  // Whether any socket is bound there.
  [[nodiscard]] bool is_taken() const;
  // Makes what is missing of the path, and listens there.
  [[nodiscard]] Fd listen_again() const;

 private:
  struct Part {
    std::filesystem::path path;
    uid_t user = 0;
    gid_t group = 0;
    mode_t mode = 0;

    void look();
    void make_folder() const;
    void set_rights() const;
  };

  bool read(const Fd& file);
  [[nodiscard]] Fd write() const;

  std::string path_;
  std::string identity_;
  std::vector<Part> parts_;
};

}  // namespace tensord::daemon
