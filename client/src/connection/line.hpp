#pragma once

#include <atomic>
#include <memory>
#include <optional>

#include "connection/daemon_socket.hpp"
#include "connection/lifeline.hpp"

namespace tensord::detail {

struct Address {
  std::string path;
  std::string secret;
  Nanos spin = 0;
};

// What any thread may ask about a Line, without the connection's lock.
struct LineStatus {
  // The daemon is gone, or the program has closed the lifeline.
  std::atomic<bool> lost = false;
  // A daemon has resumed the client since take_resumption() was last called.
  std::atomic<bool> resumed = false;
};

// A client's way to its daemon: the lifeline, and one socket after another. It never blocks.
class Line {
 public:
  // What a new client has made. Without a socket, the daemon counts as gone.
  struct Parts {
    KeptFd lifeline;
    MappedFile presence;
    std::shared_ptr<DaemonSocket> socket;
    std::vector<std::string> features;
  };

  // The address and the status must outlive it.
  Line(const Address& address, LineStatus& status, Parts parts);

  // Null while it is broken.
  [[nodiscard]] const std::shared_ptr<DaemonSocket>& socket() const { return socket_; }
  [[nodiscard]] const std::vector<std::string>& features() const { return features_; }
  [[nodiscard]] bool has_feature(std::string_view name) const;

  // One attempt at a new socket, unless it is too early for that. Returns when the next may be made.
  Nanos redial(Nanos now);
  // These are the answers to its Hello.
  void welcome(wire::Welcome welcome);
  void forgotten_by_daemon() { gone_ = status_.lost = true; }
  void drop_socket();
  std::optional<std::vector<wire::Pool>> take_resumption();

  // Requests without a reply. Each is handled before any later call, and returns false if it never will be.
  bool notify(wire::Call request) noexcept;
  bool send_fork(const wire::Fork& fork, std::span<const int> descriptors) noexcept;
  void signal_release() noexcept { lifeline_.signal_release(); }
  // No call may be sent meanwhile.
  [[nodiscard]] bool has_backlog() const { return lifeline_.has_backlog(); }
  [[nodiscard]] bool has_unsent() const { return has_backlog() || (socket_ && socket_->has_unsent()); }
  void flush() noexcept;

  // The daemon that knew this client no longer does.
  [[nodiscard]] bool gone() const { return gone_; }
  // Brings that and the status up to date.
  void look_at_lifeline();

  // Ends the client.
  void cut() noexcept;
  // For the child of a fork. Returns the parent's presence.
  MappedFile abandon() noexcept;

 private:
  [[nodiscard]] bool lost() const { return status_.lost.load(std::memory_order_relaxed); }
  // For a client without a lifeline. Null if there is no way to the daemon.
  DaemonSocket* socket_for_one_way() noexcept;

  const Address& address_;
  LineStatus& status_;
  Lifeline lifeline_;
  // After the lifeline, so that it goes first.
  MappedFile presence_;
  std::shared_ptr<DaemonSocket> socket_;
  std::vector<std::string> features_;
  std::vector<wire::Pool> resumed_pools_;
  bool gone_;
  Nanos next_dial_ = 0;
  Nanos dial_pause_ = 0;
};

}  // namespace tensord::detail
