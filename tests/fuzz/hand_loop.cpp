#include "fuzz/hand_loop.hpp"

#include <poll.h>

#include <utility>
#include <vector>

#include "daemon/common/log.hpp"
#include "daemon/io/event_loop.hpp"

namespace tensord::daemon {
namespace {

// Each calls one watch back if that is ready, and says whether it did. They are listed by their watches.
std::vector<std::pair<const Watch*, std::function<bool()>>> turns;

}  // namespace

struct EventLoop::State {};

EventLoop::EventLoop(unsigned /*workers*/) {}
EventLoop::~EventLoop() = default;

struct Watch::State {
  pollfd awaited{};
};

Watch::Watch(EventLoop& /*loop*/, int fd, Task on_readable, Task on_writable) : state_(std::make_shared<State>()) {
  state_->awaited.fd = fd;
  turns.emplace_back(
      this, [state = state_, on_readable = std::move(on_readable), on_writable = std::move(on_writable)] {
        pollfd& awaited = state->awaited;
        if (awaited.events == 0 || ::poll(&awaited, 1, 0) != 1) return false;
        const auto is_due = [&](short direction) {
          if ((awaited.events & direction) == 0 || (awaited.revents & (direction | POLLHUP | POLLERR)) == 0)
            return false;
          awaited.events = static_cast<short>(awaited.events & ~direction);
          return true;
        };
        if (is_due(POLLOUT)) on_writable();
        if (is_due(POLLIN)) on_readable();
        return true;
      });
}

Watch::~Watch() {
  state_->awaited.events = 0;
  std::erase_if(turns, [this](const auto& turn) { return turn.first == this; });
}

void Watch::await_readable() { state_->awaited.events |= POLLIN; }
void Watch::await_writable() { state_->awaited.events |= POLLOUT; }

bool log::enabled(Level /*level*/) { return false; }
void log::write(Level /*level*/, const std::string& /*message*/) {}

}  // namespace tensord::daemon

bool tensord::fuzz::turn_loop() {
  bool any = false;
  for (const auto& turn : std::vector(daemon::turns)) any = turn.second() || any;
  return any;
}
