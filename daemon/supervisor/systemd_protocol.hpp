#pragma once

#include <string>
#include <vector>

#include "base/fd.hpp"
#include "base/time.hpp"

// What a service and systemd tell each other, as sd_listen_fds(3), sd_notify(3) and sd_watchdog_enabled(3) specify it.
// libsystemd is not used, because the portable wheels would have to carry it for these few lines, on every processor.
//
// These use the environment, so all but `notify` must be called before there are threads.
namespace tensord::daemon::systemd {

// What a variable of the environment holds, or 0 if it is not set.
std::uint64_t number_of(const char* variable);
bool names_this_process(const char* variable);

struct Passed {
  std::string name;
  Fd descriptor;
};

// The descriptors that this process was started with. It removes the variables that announce them.
std::vector<Passed> take_descriptors();

// How long this process may be silent, or 0 if nobody watches it.
Nanos watchdog_timeout();

// Sends a message, with a descriptor unless that is -1. Returns an errno, or 0, which it also is if nobody listens.
int notify(const std::string& message, int descriptor = -1);

}  // namespace tensord::daemon::systemd
