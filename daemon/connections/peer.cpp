#include "daemon/connections/peer.hpp"

#include <fcntl.h>
#include <sys/socket.h>

#include <array>

#include "base/fail.hpp"
#include "base/fd.hpp"
#include "base/text.hpp"

namespace tensord::daemon {

broker::Peer peer_of_socket(int socket) {
  ucred credentials{};
  socklen_t size = sizeof credentials;
  if (::getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &credentials, &size) != 0) fail_errno("cannot identify a client");

  // With too little room the call fails and says how much it needs.
  std::vector<std::uint32_t> groups;
  size = 0;
  while (::getsockopt(socket, SOL_SOCKET, SO_PEERGROUPS, groups.data(), &size) != 0 && errno == ERANGE) {
    groups.resize(size / sizeof(gid_t));
  }
  groups.push_back(credentials.gid);
  return {.uid = credentials.uid,
          .gids = std::move(groups),
          .pid = credentials.pid,
          .command = command_of(credentials.pid)};
}

std::string command_of(std::int32_t pid) {
  // Not cmdline: reading that waits for a lock that the process can keep.
  const Fd file(::open(cat("/proc/", pid, "/comm").c_str(), O_RDONLY | O_CLOEXEC));
  std::array<char, 64> text{};
  const ssize_t size = file ? ::read(file.get(), text.data(), text.size()) : 0;
  return size > 1 ? printable({text.data(), static_cast<std::size_t>(size - 1)}) : "";
}

}  // namespace tensord::daemon
