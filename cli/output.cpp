#include "cli/output.hpp"

#include <fcntl.h>
#include <poll.h>
#include <unistd.h>

#include <csignal>

#include "base/descriptors.hpp"
#include "base/fail.hpp"
#include "base/text.hpp"

namespace tensord::cli {
namespace {

// Returns 0 or an errno.
int write_all(int fd, std::string_view text) {
  while (!text.empty()) {
    const ssize_t count = ::write(fd, text.data(), text.size());
    if (count >= 0) {
      text.remove_prefix(static_cast<std::size_t>(count));
    } else if (errno == EAGAIN) {
      pollfd room{.fd = fd, .events = POLLOUT};
      ::poll(&room, 1, -1);
    } else if (errno != EINTR) {
      return errno;
    }
  }
  return 0;
}

}  // namespace

void prepare_output() {
  std::signal(SIGPIPE, SIG_IGN);
  std::signal(SIGXFSZ, SIG_IGN);
  // Read-only, so that printing to one that was closed is still an error.
  open_standard_streams(O_RDONLY);
}

bool print(std::string_view text) {
  const int error = write_all(STDOUT_FILENO, text);
  if (error != 0 && error != EPIPE) fail_system("cannot write to standard output", error);
  return error == 0;
}

void print_aside(std::string_view text) { write_all(STDERR_FILENO, text); }

void print_error(std::string_view message) { print_aside(cat("tensorctl: ", printable(message), "\n")); }

}  // namespace tensord::cli
