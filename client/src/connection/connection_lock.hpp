#pragma once

#include "threads/locks.hpp"

namespace tensord::detail {

// A connection has one mutex for all its parts. It is taken after the session's.
class ConnectionMutex : public std::mutex {};

using ConnectionLock = std::unique_lock<ConnectionMutex>;
using ConnectionLocked = Held<ConnectionMutex>;

}  // namespace tensord::detail
