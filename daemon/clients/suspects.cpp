#include "daemon/clients/suspects.hpp"

#include "base/text.hpp"
#include "daemon/common/log.hpp"
#include "wire/request_traits.hpp"

namespace tensord::daemon {

blame::Suspect suspect_in(const Connection& connection, const wire::Request& request) {
  using Kind = blame::Suspect::Kind;
  if (connection.client == 0) {
    // A new client tries again with another secret.
    const auto* hello = std::get_if<wire::Hello>(&request.call);
    return {Kind::greeting, connection.peer.uid,
            hello != nullptr && hello->resume ? std::hash<std::string>()(hello->secret) : connection.peer.pid};
  }
  if (has_reply(request.call)) return {Kind::request, connection.client, request.id};
  return {Kind::one_way_on_connection, connection.client, request.call.index()};
}

void refuse_culprit(Connection& connection, const wire::Request& request, const broker::State& state) {
  if (connection.client == 0) fail(Code::system, blame::refusal("this process's greeting").message);
  log::warning("refusing a request of pid ", connection.peer.pid, " ", quote(connection.peer.command),
               ", which has crashed the daemon");
  if (!has_reply(request.call)) return;
  const bool took_effect = state.clients.at(connection.client).answers.contains(request.id);
  connection.send(
      {.id = request.id,
       .result = blame::refusal(took_effect ? "this request has taken effect, but answering it" : "this request")});
}

}  // namespace tensord::daemon
