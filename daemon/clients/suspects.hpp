#pragma once

#include "broker/state/state.hpp"
#include "daemon/connections/connection.hpp"
#include "daemon/supervisor/blame.hpp"

namespace tensord::daemon {

// What a crash during this request would be blamed on.
blame::Suspect suspect_in(const Connection& connection, const wire::Request& request);

// For a request that has crashed the daemon too often. Throws if it is a Hello, which ends the connection.
void refuse_culprit(Connection& connection, const wire::Request& request, const broker::State& state);

}  // namespace tensord::daemon
