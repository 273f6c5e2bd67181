#pragma once

#include <algorithm>
#include <set>

#include "broker/user_limits.hpp"
#include "daemon/common/closer.hpp"

namespace tensord::daemon {

class Connection;

// What one user's connections take of the daemon, together. The broker counts the rest.
struct Account {
  broker::UserLimits limits;
  // Also those without a Hello, and those that have ended and left descriptors unread.
  std::set<Connection*> connections;
  // Of unfinished requests and queued replies.
  std::uint64_t bytes = 0;
  // The same, and those that have been sent and may not have been read.
  std::uint64_t descriptors = 0;
  Closer closer;

  // A burst of forks on a busy machine must not look like it.
  [[nodiscard]] bool closer_is_stuck() const {
    return closer.backlog() >= std::max<std::uint64_t>(*limits.unread_descriptors, 1024);
  }
};

}  // namespace tensord::daemon
