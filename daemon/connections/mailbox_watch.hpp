#pragma once

#include <vector>

#include "daemon/io/event_loop.hpp"

namespace tensord::daemon {

class Connection;

// The connections whose mailboxes are open: the last few to have opened theirs since the daemon slept.
class MailboxWatch final : public Polled {
 public:
  explicit MailboxWatch(bool is_polled) : is_polled_(is_polled) {}

  [[nodiscard]] bool is_polled() const { return is_polled_; }
  void add(Connection& connection);
  // It may be called while a request is being served.
  void remove(const Connection& connection);

  bool poll() override;
  void stop_polling() override { close_down_to(0); }

 private:
  void close_down_to(std::size_t most);

  bool is_polled_;
  std::vector<Connection*> open_;  // Oldest first.
};

}  // namespace tensord::daemon
