#include "daemon/commit/timekeeper.hpp"

#include <algorithm>

#include "daemon/common/log.hpp"

namespace tensord::daemon {

Timekeeper::Timekeeper(EventLoop& loop, broker::Broker& broker, Nanos idle_exit, Task carry_out)
    : loop_(loop), broker_(broker), idle_exit_(idle_exit), carry_out_(std::move(carry_out)), alarm_(loop, [this] {
        on_alarm();
      }) {}

void Timekeeper::after_event() {
  const broker::State& state = broker_.state();
  std::size_t persistent = 0;
  for (const auto& [owner, names] : state.persistent_names) persistent += names.size();
  const bool idle = state.clients.empty() && state.names.size() == persistent && state.tickets.empty() &&
                    state.disks.requests.empty();
  idle_since_ = !idle ? kNever : idle_since_ != kNever ? idle_since_ : monotonic_now();
  // An alarm that rings early does no harm, and moving it costs a system call.
  alarm_.set(std::min({alarm_.instant(), broker_.next_deadline(), later_by(idle_since_, idle_exit_)}));
}

void Timekeeper::on_alarm() {
  const Nanos now = monotonic_now();
  broker_.advance(now);
  carry_out_();
  if (now >= later_by(idle_since_, idle_exit_)) {
    log::info("stopping: nothing has been held for ", idle_exit_ / kSecond, " s");
    loop_.stop();
  }
}

}  // namespace tensord::daemon
