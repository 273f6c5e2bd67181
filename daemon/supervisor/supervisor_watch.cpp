#include "daemon/supervisor/supervisor_watch.hpp"

namespace tensord::daemon {

SupervisorWatch::SupervisorWatch(EventLoop& loop, Supervisor& supervisor)
    : supervisor_(supervisor), heartbeat_(loop, [this] { beat(); }) {
  if (const KeeperLine* keeper = supervisor.keeper())
    keeper_watch_.emplace(loop, keeper->socket(), Task(), [this] { on_room_at_keeper(); });
}

void SupervisorWatch::announce_readiness() {
  supervisor_.tell("READY=1");
  beat();
}

void SupervisorWatch::beat() {
  if (supervisor_.heartbeat() == kNever) return;
  supervisor_.tell("WATCHDOG=1");
  heartbeat_.set(monotonic_now() + supervisor_.heartbeat());
  follow_up();
}

void SupervisorWatch::follow_up() {
  if (keeper_watch_ && supervisor_.keeper()->is_behind()) keeper_watch_->await_writable();
}

// If room is not what it lacks, it tries again after the next event.
void SupervisorWatch::on_room_at_keeper() {
  if (supervisor_.keeper()->catch_up()) follow_up();
}

}  // namespace tensord::daemon
