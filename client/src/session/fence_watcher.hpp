#pragma once

#include <memory>

namespace tensord::detail {

class Session;

// Has a thread call the session's release_finished() until none of its releases waits for a device any more. Without
// it, a reader that goes idle would keep its buffers from their writers. The thread starts on the first call.
void watch_fences(std::shared_ptr<Session> session) noexcept;

}  // namespace tensord::detail
