#include "values/incoming.hpp"

#include "connection/time_limit.hpp"
#include "session/client_state.hpp"
#include "values/value_codec.hpp"
#include "wire/limits.hpp"

namespace tensord::detail {

Value get(ClientState& client, std::string_view name, const GetOptions& options, wire::Annotations* annotations) {
  wire::check_name(name);
  const TimeLimit limit(options.timeout);
  Session& session = client.session();
  Response response = session.call(
      wire::Get{std::string(name), options.newer_than, from_seconds(options.timeout.count()), options.writable});
  return receive_value(session, response, annotations);
}

Response ask_for_present(Session& session, std::string_view name, Seconds timeout) {
  // With a timeout it would wait for a missing name too, so it has one only once it has lacked room.
  Response response = session.call(wire::Get{std::string(name)});
  if (const Nanos duration = from_seconds(timeout.count()); duration != 0 && response.failed_with(Code::out_of_memory))
    response = session.call(wire::Get{.name = std::string(name), .timeout = duration});
  return response;
}

Value get_present(ClientState& client, std::string_view name, Seconds timeout, wire::Annotations& annotations) {
  wire::check_name(name);
  const TimeLimit limit(timeout);
  Session& session = client.session();
  Response response = ask_for_present(session, name, timeout);
  return receive_value(session, response, &annotations);
}

}  // namespace tensord::detail
