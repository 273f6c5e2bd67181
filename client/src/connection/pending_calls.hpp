#pragma once

#include <map>
#include <memory>
#include <optional>

#include "connection/daemon_socket.hpp"
#include "connection/wakeup.hpp"

namespace tensord::detail {

// A call that has no reply yet.
struct PendingCall {
  wire::Request request;
  // The socket that it was last given to, if any.
  std::shared_ptr<DaemonSocket> sent_on;
  // One of these ends it.
  std::optional<Response> response;
  std::optional<Error> failure;
  Wakeup wakeup;
  // How many calls had been left in doubt when it was sent.
  std::uint64_t doubts_before = 0;
};

// A connection's calls in flight. Each sleeps on its own word, so that a reply wakes only the call that it is for. The
// connection's lock guards them.
class PendingCalls {
 public:
  PendingCall& add(wire::Request request) {
    PendingCall& call = calls_[request.id];
    call.request = std::move(request);
    return call;
  }
  void remove(const PendingCall& call) { calls_.erase(std::uint64_t{call.request.id}); }
  [[nodiscard]] bool empty() const { return calls_.empty(); }
  PendingCall* find(std::uint64_t id) {
    const auto found = calls_.find(id);
    return found != calls_.end() ? &found->second : nullptr;
  }

  void wake_all() noexcept {
    for (auto& [id, call] : calls_) call.wakeup.wake();
  }
  void fail_all(const Error& error) noexcept {
    for (auto& [id, call] : calls_) call.failure.emplace(error);
    wake_all();
  }

  // For a thread, while another reads the socket.
  template <class Lock>
  void follow(Lock& lock, PendingCall& call, Nanos deadline) {
    followers_[call.request.id] = &call;
    call.wakeup.sleep(lock, deadline);
    followers_.erase(call.request.id);
  }
  // The oldest is the likeliest to go on waiting, so that the job of reading does not keep changing hands.
  void wake_a_follower() noexcept {
    if (!followers_.empty()) followers_.begin()->second->wakeup.wake();
  }

 private:
  std::map<std::uint64_t, PendingCall> calls_;
  std::map<std::uint64_t, PendingCall*> followers_;
};

}  // namespace tensord::detail
