#include "connection/launch.hpp"

#include <dlfcn.h>
#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <filesystem>

#include "base/at_exit.hpp"
#include "base/fail.hpp"
#include "base/scheduler.hpp"
#include "base/text.hpp"
#include "threads/background.hpp"

namespace tensord::detail {
namespace {

namespace fs = std::filesystem;

constexpr const char* kIdleSeconds = "60";

// The daemon that was built or installed with this library, else a name to look for on the PATH.
std::string daemon_program() {
  Dl_info library{};
  std::error_code ignored;
  if (::dladdr(reinterpret_cast<void*>(&launch_daemon), &library) != 0 && library.dli_fname != nullptr) {
    const fs::path folder = fs::canonical(library.dli_fname, ignored).parent_path();
    for (const char* relative : {"bin/tensord", "../bin/tensord", TENSORD_DAEMON_FROM_LIBRARY}) {
      if (!folder.empty() && ::access((folder / relative).c_str(), X_OK) == 0) return folder / relative;
    }
  }
  return "tensord";
}

}  // namespace

void launch_daemon(const std::string& socket, Nanos deadline) {
  const std::string program = daemon_program();
  const std::string log = fs::path(socket).replace_extension("log");

  posix_spawn_file_actions_t files;
  posix_spawnattr_t attributes;
  ::posix_spawn_file_actions_init(&files);
  ::posix_spawnattr_init(&attributes);
  const AtExit clean_up([&] {
    ::posix_spawn_file_actions_destroy(&files);
    ::posix_spawnattr_destroy(&attributes);
  });
  ::posix_spawn_file_actions_addopen(&files, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
  ::posix_spawn_file_actions_addopen(&files, STDOUT_FILENO, log.c_str(), O_WRONLY | O_CREAT | O_APPEND, 0600);
  ::posix_spawn_file_actions_adddup2(&files, STDOUT_FILENO, STDERR_FILENO);
  sigset_t signals;
  ::sigemptyset(&signals);
  ::posix_spawnattr_setsigmask(&attributes, &signals);
  ::sigfillset(&signals);
  ::posix_spawnattr_setsigdefault(&attributes, &signals);
  ::posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSIGMASK | POSIX_SPAWN_SETSIGDEF);

  const std::array<const char*, 7> arguments{"tensord",    "--on-demand", "--idle-exit",
                                             kIdleSeconds, "--socket",    socket.c_str()};
  pid_t pid = 0;
  if (const int error =
          ::posix_spawnp(&pid, program.c_str(), &files, &attributes, const_cast<char**>(arguments.data()), environ)) {
    fail(Code::unavailable, "no daemon is running, and ", quote(program), " cannot be started: ", describe_errno(error),
         ". Put tensord on the PATH, or start it yourself");
  }
  // If the program reaps its own children, this fails, and the next attempt to connect tells the outcome.
  int status = 0;
  AtExit reap_later([pid] { finish_in_background([pid] { return ::waitpid(pid, nullptr, WNOHANG) != 0; }); });
  while (::waitpid(pid, &status, WNOHANG) == 0) {
    if (monotonic_now() >= deadline) fail(Code::unavailable, "the daemon takes too long to start; see ", quote(log));
    nap(kMillisecond / 2);
  }
  reap_later.dismiss();
  if (status != 0) fail(Code::unavailable, "no daemon is running, and starting one failed; see ", quote(log));
}

}  // namespace tensord::detail
