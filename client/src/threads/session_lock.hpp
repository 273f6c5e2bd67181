#pragma once

#include "threads/locks.hpp"
#include "threads/quick_mutex.hpp"

namespace tensord::detail {

// A session has one mutex for its buffers and all its channels. It is taken after a ForkExclusion and before the
// connection's. Dropping a tensor's last handle takes it, so no handle may be dropped under it.
class SessionMutex : public QuickMutex {};

using Lock = std::unique_lock<SessionMutex>;
using Locked = Held<SessionMutex>;

}  // namespace tensord::detail
