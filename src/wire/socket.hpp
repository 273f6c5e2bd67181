#pragma once

#include <sys/types.h>

#include <deque>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "base/fd.hpp"
#include "wire/frames.hpp"

namespace tensord::wire {

// Each returns a close-on-exec socket. connect_to() returns none, with errno set, if nobody listens.
Fd connect_to(const std::string& path);
// The same, but it fails with EAGAIN where that would wait for room in the listener's queue.
Fd connect_at_once(const std::string& path);
Fd listen_on(const std::string& path);
std::pair<Fd, Fd> socket_pair();
// Whether that errno of connect_to() means no more than that.
bool nobody_listens(int error);

// One sendmsg. Returns the bytes sent, or -1 with errno. The descriptors go with the first byte.
ssize_t send_some(int socket, std::string_view bytes, std::span<const int> descriptors, bool wait);
// Sends all of it. Returns false, with errno set, if the connection is broken.
bool send_all(int socket, std::string_view bytes, std::span<const int> descriptors = {});

struct Received {
  std::size_t bytes = 0;  // 0 after a signal or the socket's timeout, too.
  bool closed = false;
  // Set if any were sent, even if this process had no room for them.
  std::optional<std::vector<Fd>> descriptors;
  pid_t sender = 0;  // With SO_PASSCRED.
};

// One recvmsg, with these further flags.
Received receive_some(int socket, std::span<char> space, bool wait, int flags = 0);

// The frames and descriptors that have arrived on one socket.
class Inbox {
 public:
  enum class Arrival { data, nothing, closed };

  explicit Inbox(std::size_t max_frame_bytes) : frames_(max_frame_bytes) {}

  // One recvmsg. A signal or the socket's timeout gives `nothing`. Throws if descriptors pile up that no frame claims.
  Arrival receive(int socket, bool wait);

  std::optional<std::string_view> next_frame() { return frames_.next(); }
  // Call it for each frame that announces descriptors. There are fewer than announced if this process is at its limit.
  std::vector<Fd> take_descriptors();
  // Throws if descriptors are left although every frame that could announce them has been taken.
  void refuse_stray_descriptors() const;

  // Gives back what memory a large frame took, and returns how much is still taken. It ends the life of the frames.
  std::size_t shrink();
  [[nodiscard]] std::size_t descriptors() const;

 private:
  FrameDecoder frames_;
  std::deque<std::vector<Fd>> batches_;
};

}  // namespace tensord::wire
