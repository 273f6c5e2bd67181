#pragma once

#include <algorithm>
#include <cassert>
#include <set>

#include "broker/user_limits.hpp"
#include "daemon/common/closer.hpp"

namespace tensord::daemon {

class Connection;

// What one user's connections take of the daemon, together. The broker counts the rest.
struct Account {
  Account() = default;
  Account(const Account&) = delete;
  Account& operator=(const Account&) = delete;
  ~Account() { assert(connections.empty() && bytes == 0 && descriptors == 0 && "a charge has not come back"); }

  broker::UserLimits limits;
  // Also those without a Hello, and those that have ended and left descriptors unread.
  std::set<Connection*> connections;
  // Of unfinished requests and queued replies. Only a Charge changes it.
  std::uint64_t bytes = 0;
  // The same, and those that have been sent and may not have been read.
  std::uint64_t descriptors = 0;
  Closer closer;

  // Whether the user has sent descriptors that do not close. A burst of forks on a busy machine must not look like it.
  [[nodiscard]] bool closer_is_stuck() const {
    return closer.backlog() >= std::max<std::uint64_t>(*limits.unread_descriptors, 1024);
  }
};

}  // namespace tensord::daemon
