#pragma once

#include <map>
#include <optional>
#include <set>
#include <tuple>

#include "broker/core/call.hpp"

namespace tensord::broker {

// The calls that wait. They are not part of the State: a client sends them again when its connection breaks.
class Waits {
 public:
  void park(Call call, Wait wait);
  void wake(const Topic& topic);
  // The same, and tells them why it has failed.
  void wake_refused(const Topic& topic, const wire::Failure& refusal);
  void wake_all();
  // Those that wait for the topic are due by then at the latest.
  void hasten(const Topic& topic, Nanos until);
  // Removes and returns the oldest call that was woken or whose time has come.
  std::optional<Call> next_due(Nanos now);

  // Its timeout is over. A segment that is being committed is still waited for.
  void expire(ClientId client, RequestId request);
  void drop(ClientId client, RequestId request);
  void drop_all(ClientId client);

  [[nodiscard]] bool any(const Topic& topic) const;
  [[nodiscard]] bool has(ClientId client, RequestId request) const { return by_request_.contains({client, request}); }
  [[nodiscard]] std::size_t size() const { return parked_.size(); }
  [[nodiscard]] std::size_t count(Uid uid) const;
  [[nodiscard]] Nanos next_deadline() const {
    return !woken_.empty() ? 0 : by_time_.empty() ? kNever : by_time_.begin()->first;
  }

 private:
  using Arrival = std::uint64_t;
  using Line = std::pair<std::uint64_t, Uid>;  // Zeros for a call that stands in none.
  using Position = std::tuple<Topic, Line, Arrival>;

  static Position position_of(const Call& call, const Wait& wait);
  [[nodiscard]] std::optional<Arrival> next_in_line(const Position& position) const;
  Call remove(Arrival arrival);

  std::map<Arrival, std::pair<Call, Wait>> parked_;
  std::set<Position> by_topic_;
  std::set<std::pair<Nanos, Arrival>> by_time_;
  std::map<std::pair<ClientId, RequestId>, Arrival> by_request_;
  std::map<Uid, std::size_t> counts_;
  std::set<Arrival> woken_;
};

}  // namespace tensord::broker
