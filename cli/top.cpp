#include "cli/top.hpp"

#include <algorithm>

#include "base/fail.hpp"
#include "base/text.hpp"
#include "cli/daemon_socket.hpp"
#include "cli/processes.hpp"
#include "cli/screen.hpp"
#include "cli/traffic.hpp"

namespace tensord::cli {
namespace {

using Clock = std::chrono::steady_clock;

// Everything but the names and the traffic.
void refresh(const Client& client, ProcessFinder& finder, Overview& overview) {
  overview.status = client.status();
  overview.pools = client.pools();
  overview.clients = finder.group(client.clients());
  std::ranges::stable_sort(overview.clients.records, std::greater<>(), &ClientInfo::held_bytes);
  std::ranges::stable_sort(overview.clients.processes, std::greater<>(), &ProcessInfo::held_bytes);
}

std::vector<NameDetails> names_by_size(const Client& client) {
  std::vector<NameDetails> names = client.list_details();
  std::ranges::stable_sort(names, std::greater<>(), &NameDetails::nbytes);
  return names;
}

class LiveView {
 public:
  explicit LiveView(const std::string& socket) : client_(connect_to_running(socket)) {}

  std::string frame(std::size_t rows) {
    refresh(client_, finder_, overview_);
    overview_.traffic = meter_.sample();
    // A million names take seconds to list, which must not become the daemon's main work.
    if (const Clock::time_point start = Clock::now(); start >= names_due_) {
      overview_.names = names_by_size(client_);
      names_due_ = start + 20 * (Clock::now() - start);
    }
    return to_text(overview_, rows);
  }

 private:
  Client client_;
  ProcessFinder finder_{client_};
  Overview overview_;
  TrafficMeter meter_{client_};
  Clock::time_point names_due_;
};

}  // namespace

Overview take_overview(const Arguments& arguments) {
  const Client client = connect_to_running(arguments.socket);
  Overview overview{.traffic = measure_traffic(client, arguments.interval)};
  overview.names = names_by_size(client);
  ProcessFinder finder(client);
  refresh(client, finder, overview);
  return overview;
}

void show_live(const Arguments& arguments) {
  std::optional<LiveView> view(arguments.socket);
  const Screen screen;
  do {
    std::string frame;
    try {
      if (!view) view.emplace(arguments.socket);
      frame = view->frame(screen.rows());
    } catch (const Error& error) {
      if (error.code() != Code::unavailable) throw;
      view.reset();
      frame = cat(printable(error.what()), "\nTrying again; q quits.\n");
    }
    screen.draw(frame);
  } while (screen.pause(arguments.interval));
}

}  // namespace tensord::cli
