#pragma once

#include <tensord/client.hpp>

#include "cli/processes.hpp"
#include "cli/report.hpp"

namespace tensord::cli {

// Turns the channels' counts into rates, from one sample to the next.
class TrafficMeter {
 public:
  explicit TrafficMeter(Client client) : client_(std::move(client)) {}

  // The first has no rates.
  Traffic sample();

 private:
  Client client_;
  ProcessFinder finder_{client_};
  std::map<std::uint64_t, std::uint64_t> counts_;  // By end.
  std::optional<std::chrono::steady_clock::time_point> taken_;
};

// Takes two samples this far apart, unless there is no channel.
Traffic measure_traffic(const Client& client, Seconds interval);

}  // namespace tensord::cli
