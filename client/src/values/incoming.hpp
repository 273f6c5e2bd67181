#pragma once

#include <tensord/client.hpp>

#include "wire/messages.hpp"

// The ways to ask the daemon for a name's value.
namespace tensord::detail {

class ClientState;
class Session;
struct Response;

// `Client::get`. `annotations` gets those of the same revision, apart from its meta.
Value get(ClientState& client, std::string_view name, const GetOptions& options, wire::Annotations* annotations);

// Asks for what the name holds now. The timeout is only for the room that a value on a disk needs.
Response ask_for_present(Session& session, std::string_view name, Seconds timeout);

// The value that this finds, with its annotations.
Value get_present(ClientState& client, std::string_view name, Seconds timeout, wire::Annotations& annotations);

}  // namespace tensord::detail
