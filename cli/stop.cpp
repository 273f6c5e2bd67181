#include "cli/stop.hpp"

#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <fstream>
#include <sstream>
#include <thread>

#include "base/fail.hpp"
#include "base/time.hpp"
#include "cli/daemon_socket.hpp"
#include "cli/processes.hpp"

namespace tensord::cli {
namespace {

constexpr Nanos kTimeToStop = 30 * kSecond;

struct RunningProcess {
  std::string command;  // Empty if it has ended.
  pid_t parent = 0;
};

RunningProcess process_with(pid_t pid) {
  std::string line;
  std::getline(std::ifstream(cat("/proc/", pid, "/stat")), line);
  const std::size_t open = line.find('(');
  const std::size_t close = line.rfind(')');
  if (open == std::string::npos || close == std::string::npos) return {};
  char state = 'Z';
  pid_t parent = 0;
  std::istringstream(line.substr(close + 1)) >> state >> parent;
  return {state == 'Z' ? "" : line.substr(open + 1, close - open - 1), parent};
}

bool has_store(const Client& client) {
  return std::ranges::any_of(Metrics{client.metrics()}.samples(), [](const auto& sample) {
    return sample.name == "tensord_survives_restart" && sample.value == 1;
  });
}

// A copy on a disk that has failed may never be read again.
std::uint64_t names_on_working_disks(const Client& client) {
  const auto samples = Metrics{client.metrics()}.samples();
  std::uint64_t names = 0;
  for (const auto& count : samples) {
    const auto says_it_works = [&](const auto& sample) {
      return sample.name == "tensord_disk_up" && sample.labels == count.labels && sample.value == 1;
    };
    if (count.name == "tensord_disk_names" && std::ranges::any_of(samples, says_it_works)) names += count.value;
  }
  return names;
}

std::string what_would_be_lost(const Client& client) {
  const Status status = client.status();
  const auto holders = std::ranges::count_if(client.clients(), [](const ClientInfo& any) { return any.buffers != 0; });
  std::string losses;
  const auto add = [&](std::uint64_t count, const char* one, const char* many) {
    if (count != 0) losses += cat(losses.empty() ? "" : ", ", count, " ", count == 1 ? one : many);
  };
  add(status.names - std::min(status.names, names_on_working_disks(client)), "name", "names");
  add(status.tickets, "ticket", "tickets");
  add(client.channels().size(), "channel", "channels");
  add(holders, "client that holds tensors", "clients that hold tensors");
  return losses;
}

}  // namespace

Stopped stop_daemon(const std::string& socket, bool force) {
  Client client = connect_to_running(socket);
  const pid_t pid = client.status().pid;
  const RunningProcess daemon = process_with(pid);
  if (!shares_our_pids(client))
    fail(Code::unsupported, "the daemon runs in another container; stop that, or run tensorctl stop inside it");
  if (::kill(pid, 0) != 0 && errno == EPERM)
    fail(Code::permission_denied, "only root and the daemon's own user may stop it");
  if (daemon.command != "tensord") fail(Code::unavailable, "the daemon is restarting; try again");
  const bool has_keeper = process_with(daemon.parent).command == "tensord-keeper";
  if (!has_keeper && has_store(client)) {
    fail(Code::unsupported,
         "systemd would start this daemon again; use systemctl stop tensord.socket tensord.service, with --user if it "
         "is a user's");
  }
  if (const std::string losses = force ? "" : what_would_be_lost(client); !losses.empty())
    fail(Code::invalid_argument, "the daemon still has ", losses,
         "; add --force to stop it all the same, and lose that");

  client.close();
  if (::kill(pid, SIGTERM) != 0) fail_errno("cannot signal pid ", pid);
  // The keeper ends last, and removes the socket.
  const Nanos deadline = monotonic_now() + kTimeToStop;
  while (!process_with(has_keeper ? daemon.parent : pid).command.empty()) {
    if (monotonic_now() > deadline) fail(Code::timeout, "pid ", pid, " has been told to stop, but has not within 30 s");
    std::this_thread::sleep_for(std::chrono::milliseconds(2));
  }
  return {pid};
}

}  // namespace tensord::cli
