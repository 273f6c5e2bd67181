#include "cli/daemon_socket.hpp"

#include "base/fail.hpp"
#include "base/text.hpp"
#include "wire/socket.hpp"
#include "wire/socket_path.hpp"
#include "wire/state_folder.hpp"

namespace tensord::cli {

DaemonSocket find_socket(const std::string& given) {
  if (!given.empty()) return {given};
  if (std::string path = wire::socket_from_environment(); !path.empty()) return {path};
  const auto is_vacant = [](const std::string& path) {
    return !wire::connect_at_once(path) && wire::nobody_listens(errno);
  };
  if (!is_vacant(wire::kSystemSocket)) return {wire::kSystemSocket};
  // Only looking must not make the folder, which a container's read-only root would refuse.
  if (std::string path = wire::user_socket_path(); is_vacant(path)) return {path, true};
  return {wire::user_socket()};
}

Client connect_to_names(const std::string& given) {
  const DaemonSocket socket = find_socket(given);
  std::error_code missing;
  const bool has_names =
      socket.on_demand && !is_empty(wire::default_disk(socket.path, false) / "values", missing) && !missing;
  return has_names ? connect() : connect_to_running(given);
}

Client connect_to_running(const std::string& given) {
  const DaemonSocket socket = find_socket(given);
  if (socket.on_demand) {
    fail(Code::unavailable, "no daemon is running, neither at ", quote(wire::kSystemSocket), " nor at ",
         quote(socket.path), "; connect() and tensorctl put start your own, and --socket names another");
  }
  return connect({.socket = socket.path});
}

}  // namespace tensord::cli
