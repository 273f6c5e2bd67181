#include "cli/traffic.hpp"

#include <thread>

namespace tensord::cli {

Traffic TrafficMeter::sample() {
  Traffic traffic{.channels = client_.channel_details()};
  const auto now = std::chrono::steady_clock::now();
  const auto before = std::exchange(counts_, {});
  const auto then = std::exchange(taken_, now);
  for (const ChannelDetails& channel : traffic.channels) {
    for (const auto* ends : {&channel.senders, &channel.receivers}) {
      for (const EndInfo& end : *ends) {
        if (!traffic.scripts.contains(end.pid)) traffic.scripts[end.pid] = finder_.script_of(end.pid);
        counts_[end.id] = end.messages;
        if (!then) continue;
        // An end that has joined since started at 0. A count can fall when the daemon restarts.
        const auto earlier = before.find(end.id);
        const std::uint64_t base = earlier == before.end() ? 0 : std::min(earlier->second, end.messages);
        traffic.rates[end.id] = static_cast<double>(end.messages - base) / Seconds(now - *then).count();
      }
    }
  }
  return traffic;
}

Traffic measure_traffic(const Client& client, Seconds interval) {
  TrafficMeter meter(client);
  if (meter.sample().channels.empty()) return {};
  std::this_thread::sleep_for(interval);
  return meter.sample();
}

}  // namespace tensord::cli
