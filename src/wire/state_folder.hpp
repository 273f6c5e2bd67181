#pragma once

#include <filesystem>
#include <string>

// Where a daemon keeps what outlasts a reboot. Each returns an empty path if this user has no such place.
namespace tensord::wire {

// Unless `trust_systemd`, STATE_DIRECTORY is meant for the program that started this one. Call it before any thread
// starts.
std::filesystem::path state_folder(bool trust_systemd);
// Whether that is a folder which systemd has made for the service.
bool has_systemd_state();

// For the persistent names of the daemon at this socket, if its config gives them no other. It may not exist yet.
std::filesystem::path default_disk(const std::string& socket, bool trust_systemd);

}  // namespace tensord::wire
