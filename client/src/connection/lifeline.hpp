#pragma once

#include <deque>
#include <span>

#include "base/kept_fd.hpp"
#include "base/mapped_file.hpp"
#include "wire/messages.hpp"

namespace tensord::detail {

// Keeps a client alive in the daemon's eyes without a descriptor: a lock on its ledger, which the kernel keeps as long
// as this mapping. It is empty where /proc is not mounted.
MappedFile make_presence(const Fd& ledger) noexcept;

// A client's end of its lifeline, and the requests without a reply that go there. Nothing here ever blocks: what the
// socket has no room for waits in a backlog.
class Lifeline {
 public:
  enum class State {
    holds,
    daemon_gone,
    taken_away,  // The program has closed the descriptor.
  };

  // Without a socket, the daemon counts as gone.
  explicit Lifeline(KeptFd socket) : socket_(std::move(socket)) {}

  [[nodiscard]] State state() const;

  void signal_release() noexcept;
  void add(wire::Call request) noexcept;
  // It may overtake the backlog. Returns false if even the room that is kept for forks is full.
  bool send_fork(const wire::Fork& fork, std::span<const int> descriptors) noexcept;
  [[nodiscard]] bool has_backlog() const { return !backlog_.empty() || signal_owed_; }
  void send_backlog() noexcept;

  // Ends the client.
  void cut() noexcept;
  // For the child of a fork, whose copy would keep the parent alive.
  void close() noexcept;

 private:
  bool send(const wire::Call& request, std::span<const int> descriptors = {});
  [[nodiscard]] bool has_room() const;

  KeptFd socket_;
  std::deque<wire::Call> backlog_;
  std::uint64_t last_one_way_id_ = 0;
  unsigned signals_in_a_row_ = 0;
  bool signal_owed_ = false;
};

}  // namespace tensord::detail
