#pragma once

#include <optional>

#include "base/at_exit.hpp"
#include "base/spin.hpp"
#include "connection/connection_lock.hpp"
#include "connection/daemon_socket.hpp"
#include "shared/mailbox.hpp"

namespace tensord::detail {

// The client's side of the mailbox, through which a daemon that is polling answers a request without a system call.
// One call at a time uses it.
class MailboxCaller {
 public:
  MailboxCaller(shared::Mailbox& mailbox, Nanos spin) : mailbox_(mailbox), spinner_(spin) {}

  // If it returns true, the caller must collect() before it lets go of the lock.
  [[nodiscard]] bool try_post(ConnectionLocked lock, std::string_view frame) {
    return !busy_(lock) && mailbox_.post(frame.substr(wire::kHeaderBytes));
  }

  // Returns nothing if the reply is not there soon. It then comes on the socket.
  std::optional<Response> collect(ConnectionLock& lock) {
    assert(!busy_(lock));
    busy_(lock) = true;
    const AtExit done([&] { busy_(lock) = false; });
    const Unlocked unlocked(lock);
    spinner_.poll([this] { return soon([this] { return !mailbox_.is_posted(); }); });
    shared::Mailbox::Copy copy;
    const auto reply = mailbox_.collect(copy);
    if (!reply) return std::nullopt;
    return Response{decode_reply(*reply)};
  }

 private:
  shared::Mailbox& mailbox_;
  Guarded<bool, ConnectionLocked> busy_;
  Spinner spinner_;  // It belongs to the call that has set busy_.
};

}  // namespace tensord::detail
