#pragma once

#include <tuple>

#include "base/fd.hpp"
#include "threads/fork_exclusion.hpp"
#include "wire/socket.hpp"

namespace tensord::detail {

// A lifeline that has no session yet. If another thread forks meanwhile, the child closes its copy, which would
// otherwise keep the parent's holds alive.
class NewLifeline final : private ForkListener {
 public:
  NewLifeline() {
    const ForkExclusion no_fork;
    std::tie(own_end_, daemon_end_) = wire::socket_pair();
    start_listening(no_fork);
  }
  ~NewLifeline() { close(); }

  [[nodiscard]] int daemon_end() const { return daemon_end_.get(); }
  Fd take(const ForkExclusion& /*no_fork*/) { return std::move(own_end_); }

 private:
  void after_fork_in_child() noexcept override { close(); }
  void close() noexcept {
    const ForkExclusion no_fork;
    own_end_.reset();
    daemon_end_.reset();
    stop_listening(no_fork);
  }

  Fd own_end_;
  Fd daemon_end_;
};

}  // namespace tensord::detail
