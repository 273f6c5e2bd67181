#pragma once

#include <memory>
#include <vector>

#include "connection/quick_mutex.hpp"

namespace tensord::detail {

class ChannelLink;
class Session;

// The links that a session's ends have let go of since its last call on a channel. A message that is kept would keep
// its link, here and in the daemon, so its loan is traded for holds. The session's lock guards it.
class DepartedLinks {
 public:
  void add(ChannelLink& link);
  [[nodiscard]] bool empty() const { return links_.empty(); }
  // It lets go of the lock while it asks the daemon. If it throws, the next call goes on where it stopped.
  [[gnu::noinline]] void free_all(Lock& lock, Session& session);

 private:
  std::vector<std::weak_ptr<ChannelLink>> links_;
};

}  // namespace tensord::detail
