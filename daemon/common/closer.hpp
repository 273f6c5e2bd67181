#pragma once

#include <memory>
#include <vector>

#include "base/fd.hpp"

namespace tensord::daemon {

// Gets rid of descriptors that one user has sent. Closing one can take as long as its sender likes: a TCP socket
// lingers, a FUSE file flushes, and a Unix socket may have either in its queue. So that is done on a thread which runs
// only while it has work, and which serves nobody else.
class Closer {
 public:
  Closer();

  // Empties the vector.
  void close(std::vector<Fd>& descriptors);
  // Throws away what has arrived on a socket, and lets no more arrive. The caller can then close it without delay.
  void discard_input(const Fd& socket);
  // How many descriptors wait for the thread.
  [[nodiscard]] std::size_t backlog() const;

 private:
  struct Queue;
  void push(Fd descriptor, bool drain);

  std::shared_ptr<Queue> queue_;
};

}  // namespace tensord::daemon
