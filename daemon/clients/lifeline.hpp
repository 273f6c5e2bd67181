#pragma once

#include <optional>
#include <vector>

#include "base/mapped_file.hpp"
#include "daemon/common/closer.hpp"
#include "daemon/io/event_loop.hpp"
#include "shared/ledger.hpp"
#include "wire/messages.hpp"

namespace tensord::daemon {

// What the daemon keeps open for a client as long as that lives: its lifeline and its ledger. The lifeline is a socket
// whose end shows the client's. It carries one-way requests, and release signals: single bytes which say that the
// client has released something through its ledger.
class Lifeline {
 public:
  // What comes first on the socket: its end, release signals, a one-way request, or nothing.
  struct News {
    bool closed = false;
    std::size_t bytes = 0;
    std::int32_t pid = 0;  // Of the process that wrote them, if the socket tells.
    std::optional<wire::Request> request;
    std::vector<Fd> descriptors;
  };

  // Checks both descriptors, which come from the client, and copies them. If there is no ledger, it makes one.
  Lifeline(const Fd& socket, Fd& ledger);

  void watch(EventLoop& loop, Task on_news);
  void await_news() {
    if (watch_) watch_->await_readable();
  }
  // The news stays on the socket, where the next daemon would find it, until it is dismissed. Descriptors
  // that are not returned go to the closer.
  [[nodiscard]] News peek(Closer& closer) const;
  void dismiss(std::size_t bytes, Closer& closer) const;
  // For a client that is ended against its will.
  void cut(Closer& closer) {
    closer.discard_input(socket_);
    ledger_file_.reset();
  }
  // Once the socket has closed: whether the client lives on, by a lock on its ledger.
  [[nodiscard]] bool outlives_socket();

  [[nodiscard]] int socket() const { return socket_.get(); }
  [[nodiscard]] shared::Ledger ledger() const { return shared::Ledger(ledger_.data()); }

 private:
  Fd socket_;
  Fd ledger_file_;
  MappedFile ledger_;
  std::unique_ptr<Watch> watch_;
};

// Throws unless a client's descriptor is a connected Unix stream socket.
void require_stream_socket(const Fd& socket, const char* role);

}  // namespace tensord::daemon
