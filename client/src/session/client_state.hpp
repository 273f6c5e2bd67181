#pragma once

#include <tensord/client.hpp>

#include "session/session.hpp"

namespace tensord::detail {

// What the copies of one Client share: the session, and a new one whenever that is lost.
class ClientState : public std::enable_shared_from_this<ClientState> {
 public:
  static Client connect(const ConnectOptions& options);
  // Throws `closed` for an empty client.
  static ClientState& of(const Client& client) {
    if (!client.state_) fail_closed();
    return *client.state_;
  }
  // For tensors that need a pool and came from no client. It connects on first use and lasts as long as the process.
  static ClientState& of_process();

  explicit ClientState(ConnectOptions options) : options_(std::move(options)) {}
  ClientState(const ClientState&) = delete;
  ClientState& operator=(const ClientState&) = delete;
  ~ClientState() { close(); }

  // Valid as long as this object. Throws `closed` or `unavailable`.
  Session& session() {
    Session& present = session_for_cache();
    return present.connection().found_lost() ? renew() : present;
  }
  // The same with no system call, so that it may be one whose loss no call has shown yet.
  Session& session_for_cache() {
    Session* current = live_session();
    return current != nullptr ? *current : renew();
  }
  // The same, with null instead of connecting again.
  [[nodiscard]] Session* live_session() const {
    Session* current = current_.load(std::memory_order_acquire);
    return current != nullptr && !current->lost() ? current : nullptr;
  }
  // That of the present session; empty once it is closed.
  [[nodiscard]] std::string socket() const {
    const Session* current = current_.load(std::memory_order_acquire);
    return current != nullptr ? current->socket() : "";
  }
  [[nodiscard]] bool is_closed() const { return current_.load(std::memory_order_acquire) == nullptr; }
  [[nodiscard]] bool has_renewed() const { return renewed_.load(std::memory_order_relaxed); }
  void close() noexcept;

 private:
  [[noreturn]] static void fail_closed();
  Session& renew();

  const ConnectOptions options_;
  std::atomic<Session*> current_ = nullptr;
  std::atomic<bool> renewed_ = false;
  // Lost sessions are kept, because other threads may still be inside them.
  Guarded<std::vector<std::shared_ptr<Session>>, ForkExclusion> sessions_;
  Guarded<bool, ForkExclusion> closed_;
};

// Client::empty() into an empty handle, if the cache has a buffer. It never waits.
bool allocate_at_once(const Client& client, Dims shape, DType dtype, Tensor& tensor);

}  // namespace tensord::detail
