#include "base/descriptors.hpp"

#include <fcntl.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>

#include <filesystem>
#include <vector>

#include "base/fail.hpp"

namespace tensord {

Fd new_epoll() {
  Fd epoll(::epoll_create1(EPOLL_CLOEXEC));
  if (!epoll) fail_errno("cannot make an epoll instance");
  return epoll;
}

Fd new_eventfd() {
  Fd counter(::eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK));
  if (!counter) fail_errno("cannot make an eventfd");
  return counter;
}

void open_standard_streams(int flags) {
  for (int stream = STDIN_FILENO; stream <= STDERR_FILENO; ++stream) {
    if (::fcntl(stream, F_GETFD) < 0 && ::open("/dev/null", flags) != stream) fail_errno("cannot open /dev/null");
  }
}

void close_all_but_standard_streams() {
  std::vector<int> open;
  std::error_code without_proc;
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd", without_proc))
    open.push_back(std::stoi(entry.path().filename()));
  for (const int descriptor : open) {
    if (descriptor > STDERR_FILENO) ::close(descriptor);
  }
}

}  // namespace tensord
