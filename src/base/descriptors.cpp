#include "base/descriptors.hpp"

#include <fcntl.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>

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

}  // namespace tensord
