#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <optional>

#include "connection/connection_lock.hpp"
#include "connection/daemon_socket.hpp"
#include "threads/wakeup.hpp"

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
  // Whether closing the client ends it. Tensors outlive their client, so their calls go on unless they wait.
  bool ends_with_client = false;
  // How many calls had been left in doubt when it was sent.
  std::uint64_t doubts_before = 0;
};

// A connection's calls in flight. It numbers them, matches replies to them, and has each new request acknowledge the
// replies that were taken. Each call sleeps on its own word, so that a reply wakes only the call that it is for.
class PendingCalls {
 public:
  // `in_doubt` is kept true while a call that was given up may yet share a buffer.
  explicit PendingCalls(std::atomic<bool>& in_doubt) : in_doubt_(in_doubt) {}

  std::uint64_t next_id() { return ++last_id_; }
  PendingCall& add(wire::Call call, std::size_t descriptors);
  void note_sent(PendingCall& call, std::shared_ptr<DaemonSocket> socket) const {
    call.sent_on = std::move(socket);
    call.doubts_before = doubts_;
  }
  // Gives a reply to the call with its id, if that still waits, and wakes it.
  void deliver(Response response);
  void answer(PendingCall& call, Response response);
  Response take_response(PendingCall& call);
  // Returns the id to cancel, if the call was sent and its response was not taken.
  [[nodiscard]] std::optional<std::uint64_t> remove(const PendingCall& call) noexcept;

  void wake_all() noexcept;
  void fail_all(const Error& error) noexcept;
  void close_client() noexcept;
  // Sleeps while another thread reads the socket.
  void follow(ConnectionLock& lock, PendingCall& call, Nanos deadline);
  void wake_a_follower() noexcept;

 private:
  std::atomic<bool>& in_doubt_;
  std::map<std::uint64_t, PendingCall> calls_;
  std::map<std::uint64_t, PendingCall*> followers_;
  std::uint64_t last_id_ = 0;
  std::uint64_t doubts_ = 0;
  std::vector<std::uint64_t> received_;
  std::vector<std::uint64_t> retired_;  // Segments, from replies that nobody was waiting for.
};

}  // namespace tensord::detail
