#include "session/client_state.hpp"

#include "threads/fork_exclusion.hpp"
#include "wire/socket_path.hpp"

namespace tensord::detail {

Client ClientState::connect(const ConnectOptions& options) {
  // A later session must find the same daemon, whatever has happened to the environment or the working directory.
  const std::shared_ptr<Session> session = Session::open(options);
  ConnectOptions again = options;
  if (!options.socket.empty() || !wire::socket_from_environment().empty()) again.socket = session->socket();

  Client client;
  client.state_ = std::make_shared<ClientState>(std::move(again));
  session->set_owner(client.state_);
  client.state_->sessions_(ForkExclusion()).push_back(session);
  client.state_->current_ = session.get();
  return client;
}

ClientState& ClientState::of_process() {
  static const auto* const state = new std::shared_ptr(std::make_shared<ClientState>(ConnectOptions()));
  return **state;
}

void ClientState::fail_closed() { fail(Code::closed, "the client is closed; call connect() for a new one"); }

Session& ClientState::renew() {
  const auto usable = [this](const ForkExclusion& lock) -> Session* {
    if (closed_(lock)) fail_closed();
    return !sessions_(lock).empty() && !sessions_(lock).back()->lost() ? sessions_(lock).back().get() : nullptr;
  };
  {
    const ForkExclusion lock;
    if (Session* session = usable(lock)) return *session;
  }
  const std::shared_ptr<Session> opened = Session::open(options_);
  opened->set_owner(weak_from_this());
  const ForkExclusion lock;
  if (Session* session = usable(lock)) return *session;
  if (!sessions_(lock).empty()) sessions_(lock).back()->close();
  renewed_ = !sessions_(lock).empty();
  sessions_(lock).push_back(opened);
  current_ = opened.get();
  return *opened;
}

void ClientState::close() noexcept {
  Session* session = nullptr;
  {
    const ForkExclusion lock;
    closed_(lock) = true;
    session = current_.exchange(nullptr);
  }
  if (session != nullptr) session->close();
}

}  // namespace tensord::detail
