#include "channel/channel_link.hpp"

#include <sys/socket.h>

#include "session/session.hpp"

namespace tensord::detail {

void ChannelLink::wake_peer(std::uint32_t changes) const {
  const std::uint32_t how = shared::mark_woken(peers_wake_word_, changes);
  if ((how & shared::kByFutex) != 0) shared::futex_wake_all(peers_wake_word_.word);
  if ((how & shared::kBySocket) == 0 || !socket_) return;
  const int socket = socket_.get();
  ::send(socket, "!", 1, MSG_DONTWAIT | MSG_NOSIGNAL);
  // If the program has closed it, the end's next call must say so.
  if (socket < 0) std::ignore = session_.connection().found_gone();
}

}  // namespace tensord::detail
