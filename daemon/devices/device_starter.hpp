#pragma once

#include "daemon/commit/committer.hpp"
#include "daemon/common/job_thread.hpp"

namespace tensord::daemon {

// Gives the pools that need a driver their devices, while the daemon already serves the others. It probes on the
// driver's thread, and again, ever less often, as long as a driver or a configured device fails.
//
// Clients learn of pools only from a Welcome, so it ends their connections when the pools change. They connect again by
// themselves, as after a restart. For the loop's thread.
class DeviceStarter {
 public:
  struct Parts {
    const Config& config;  // The one in force.
    const Supervisor& supervisor;
    JobThread& driver;
    std::vector<Pool>& pools;
    broker::Broker& broker;
    ConnectionTable& connections;
    Recorder& recorder;
    Committer& committer;
  };
  DeviceStarter(EventLoop& loop, const Parts& parts);

  void start();

 private:
  void probe();
  void apply(const Probe& probe);
  void place(const Probe::Found& found);
  void fail_all(const std::string& reason);
  void announce();
  void warn_once(const std::string& text);

  Parts parts_;
  Alarm patience_;
  Alarm next_probe_;
  Nanos pause_ = kSecond;
  std::set<std::string> warnings_;
};

}  // namespace tensord::daemon
