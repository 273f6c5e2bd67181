#pragma once

#include "daemon/supervisor/supervisor.hpp"

// The keeper: where systemd does not, a parent process holds the daemon's descriptors and starts it again when it dies
// or stops answering.
//
// It speaks systemd's protocol, with two differences. The messages of sd_notify(3) come over an inherited socket, which
// no other user can reach, and the value of LISTEN_FDNAMES is in an inherited file. A keeper outlives upgrades of its
// daemon, so none of this can change.
//
// It waits with ppoll(2) and not with Asio. It has two descriptors to watch, and it forks and renumbers descriptors for
// each daemon, which a reactor and its signal handlers would have to be told of.
namespace tensord::daemon {

// The number of the file with the names.
inline constexpr const char* kKeeperVariable = "TENSORD_KEEPER";
// The names of the socket to the keeper, and of what the daemon only has to close.
inline constexpr const char* kKeeperChannel = "keeper";
inline constexpr const char* kKeeperOwn = "own";

// The path by which this program was started. Ask before changing the working directory.
std::string own_program();

// Runs `program` with these arguments and this listening socket until it is meant to stop, and returns the exit status.
// `config` is the first thing in the store. What the daemon says of its readiness goes on to `above`. A daemon that is
// silent for as long as `watchdog`, which may be kNever, is replaced.
int keep_daemon(const std::string& program, char** arguments, int listener, Fd config, Nanos watchdog,
                const Supervisor& above);

}  // namespace tensord::daemon
