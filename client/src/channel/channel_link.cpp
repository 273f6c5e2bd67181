#include "channel/channel_link.hpp"

#include <sys/socket.h>

#include "session/session.hpp"

namespace tensord::detail {

[[gnu::noinline]] void ChannelLink::ring_by_socket() const {
  const int socket = socket_.get();
  ::send(socket, "!", 1, MSG_DONTWAIT | MSG_NOSIGNAL);
  // If the program has closed it, the end's next call must say so.
  if (socket < 0) std::ignore = session_.connection().found_gone();
}

}  // namespace tensord::detail
