#pragma once

#include <sys/types.h>

#include <utility>

#include "base/fd.hpp"

namespace tensord {

// A descriptor that the client library keeps between calls. The program may close it meanwhile, as one that daemonizes
// does, and open something else under its number. So it is recognised before each use, and before it is closed.
class KeptFd {
 public:
  KeptFd() = default;
  // For a socket or a file, which its inode identifies.
  explicit KeptFd(Fd descriptor);
  // For an epoll or an eventfd of this process's making. All of those share one inode, so it is given a mark.
  static KeptFd marked(Fd descriptor);

  KeptFd(KeptFd&& other) noexcept : identity_(std::exchange(other.identity_, {})) {}
  KeptFd& operator=(KeptFd&& other) noexcept {
    reset();
    identity_ = std::exchange(other.identity_, {});
    return *this;
  }
  ~KeptFd() { reset(); }

  // Whether it has been given a descriptor.
  explicit operator bool() const { return identity_.number >= 0; }
  // -1, with which a system call does nothing, if it is no longer the library's. It makes a system call itself.
  [[nodiscard]] int get() const;
  [[nodiscard]] bool was_taken_away() const { return identity_.number >= 0 && get() < 0; }
  // Only to look it up by.
  [[nodiscard]] int number() const { return identity_.number; }

  void reset();
  // Lets go of it without closing it.
  void forget() { identity_ = {}; }

 private:
  struct Identity {
    int number = -1;
    int mark = 0;
    dev_t device = 0;
    ino_t inode = 0;
  };

  Identity identity_;
};

}  // namespace tensord
