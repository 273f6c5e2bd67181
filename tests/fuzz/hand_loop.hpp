#pragma once

// Stands in for the daemon's event loop and log, so that an input decides when the loop turns.
namespace tensord::fuzz {

// Calls back each daemon::Watch that is ready, and returns whether there was any.
bool turn_loop();

}  // namespace tensord::fuzz
