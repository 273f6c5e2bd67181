#include "wire/socket_path.hpp"

#include <sys/stat.h>
#include <unistd.h>

#include <cstdlib>

#include "base/fail.hpp"
#include "base/text.hpp"

namespace tensord::wire {
namespace {

bool is_own_folder(const char* path, mode_t forbidden) {
  struct stat status {};
  return ::lstat(path, &status) == 0 && S_ISDIR(status.st_mode) && status.st_uid == ::geteuid() &&
         (status.st_mode & forbidden) == 0;
}

constexpr const char* kSocketFile = "/tensord.sock";

std::string user_folder() {
  // su and sudo can leave another user's XDG_RUNTIME_DIR in the environment.
  const char* runtime = ::secure_getenv("XDG_RUNTIME_DIR");
  return runtime != nullptr && runtime[0] == '/' && is_own_folder(runtime, 0) ? cat(runtime, "/tensord")
                                                                              : cat("/tmp/tensord-", ::geteuid());
}

}  // namespace

std::string socket_from_environment() {
  const char* path = ::secure_getenv("TENSORD_SOCKET");
  return path != nullptr ? path : "";
}

std::string user_socket_path() { return user_folder() + kSocketFile; }

std::string user_socket() {
  const std::string folder = user_folder();
  if (::mkdir(folder.c_str(), 0700) != 0 && errno != EEXIST) fail_errno("cannot make the folder ", quote(folder));
  if (!is_own_folder(folder.c_str(), S_IWGRP | S_IWOTH)) {
    fail(Code::permission_denied, quote(folder),
         " is not a folder that only this user can write; remove it, or set TENSORD_SOCKET or XDG_RUNTIME_DIR");
  }
  return folder + kSocketFile;
}

}  // namespace tensord::wire
