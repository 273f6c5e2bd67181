#include "daemon/supervisor/systemd_protocol.hpp"

#include <fcntl.h>
#include <sys/socket.h>
#include <sys/un.h>

#include <cstdlib>
#include <sstream>

#include "base/fail.hpp"
#include "wire/socket.hpp"

// NOLINTBEGIN(concurrency-mt-unsafe): the environment does not change once there are threads.
namespace tensord::daemon::systemd {
namespace {

constexpr int kFirstDescriptor = 3;

std::string text_of(const char* variable) {
  const char* text = std::getenv(variable);
  return text != nullptr ? text : "";
}

}  // namespace

std::uint64_t number_of(const char* variable) { return std::strtoull(text_of(variable).c_str(), nullptr, 10); }
bool names_this_process(const char* variable) { return std::cmp_equal(number_of(variable), ::getpid()); }

std::vector<Passed> take_descriptors() {
  const std::uint64_t count = names_this_process("LISTEN_PID") ? number_of("LISTEN_FDS") : 0;
  std::istringstream names(text_of("LISTEN_FDNAMES"));
  for (const char* variable : {"LISTEN_PID", "LISTEN_PIDFDID", "LISTEN_FDS", "LISTEN_FDNAMES"}) ::unsetenv(variable);

  std::vector<Passed> passed;
  for (int descriptor = kFirstDescriptor; passed.size() < count; ++descriptor) {
    if (::fcntl(descriptor, F_SETFD, FD_CLOEXEC) != 0)
      fail_errno("cannot take the descriptors that LISTEN_FDS announces");
    std::string name;
    if (!std::getline(names, name, ':')) name = "unknown";
    passed.push_back({std::move(name), Fd(descriptor)});
  }
  return passed;
}

Nanos watchdog_timeout() {
  const bool is_for_us = text_of("WATCHDOG_PID").empty() || names_this_process("WATCHDOG_PID");
  return is_for_us ? number_of("WATCHDOG_USEC") * kMicrosecond : 0;
}

int notify(const std::string& message, int descriptor) {
  const std::string path = text_of("NOTIFY_SOCKET");
  if (path.empty()) return 0;
  sockaddr_un address{.sun_family = AF_UNIX};
  if (path.size() > sizeof address.sun_path) return ENAMETOOLONG;
  path.copy(address.sun_path, path.size());
  // An abstract name.
  if (path.front() == '@') address.sun_path[0] = '\0';

  const Fd socket(::socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0));
  const auto length = static_cast<socklen_t>(offsetof(sockaddr_un, sun_path) + path.size());
  if (!socket || ::connect(socket.get(), reinterpret_cast<const sockaddr*>(&address), length) != 0) return errno;
  return wire::send_all(socket.get(), message, {&descriptor, descriptor < 0 ? 0U : 1U}) ? 0 : errno;
}

}  // namespace tensord::daemon::systemd
// NOLINTEND(concurrency-mt-unsafe)
