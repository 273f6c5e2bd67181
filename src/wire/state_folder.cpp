#include "wire/state_folder.hpp"

#include <pwd.h>
#include <sys/stat.h>
#include <unistd.h>

namespace tensord::wire {
namespace {

std::filesystem::path absolute_path_in(const char* variable) {
  const std::string_view text = ::secure_getenv(variable) != nullptr ? ::secure_getenv(variable) : "";
  return text.starts_with('/') ? text : "";
}

// su and sudo can leave another user's folders in the environment.
bool would_be_own(std::filesystem::path folder) {
  struct stat status {};
  while (::stat(folder.c_str(), &status) != 0 && folder.has_relative_path()) folder = folder.parent_path();
  return !folder.empty() && status.st_uid == ::geteuid();
}

}  // namespace

std::filesystem::path state_folder(bool trust_systemd) {
  if (const std::string list = absolute_path_in("STATE_DIRECTORY"); trust_systemd && !list.empty())
    return list.substr(0, list.find(':'));
  if (const auto states = absolute_path_in("XDG_STATE_HOME"); !states.empty())
    return would_be_own(states) ? states / "tensord" : "";
  std::filesystem::path home = absolute_path_in("HOME");
  if (!would_be_own(home)) {
    const passwd* user = ::getpwuid(::geteuid());  // NOLINT(concurrency-mt-unsafe): there are no threads yet.
    home = user != nullptr ? user->pw_dir : "";
  }
  return would_be_own(home) ? home / ".local/state/tensord" : "";
}

bool has_systemd_state() { return !absolute_path_in("STATE_DIRECTORY").empty(); }

std::filesystem::path default_disk(const std::string& socket, bool trust_systemd) {
  const std::filesystem::path folder = state_folder(trust_systemd);
  if (folder.empty() || socket.empty()) return {};
  std::error_code failed;
  const std::filesystem::path path =
      std::filesystem::weakly_canonical(std::filesystem::absolute(socket, failed), failed);
  return failed ? std::filesystem::path() : folder / "names" / path.relative_path();
}

}  // namespace tensord::wire
