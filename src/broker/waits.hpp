#pragma once

#include <map>
#include <optional>
#include <set>
#include <tuple>

#include "broker/state/records.hpp"

namespace tensord::broker {

// What a call can wait for.
struct Topic {
  enum class Kind { name, room, segment, sole_holder, returns };

  Kind kind = Kind::name;
  std::uint64_t id = 0;  // A pool, a segment or a buffer.
  std::string name;

  auto operator<=>(const Topic&) const = default;
};

// How widely an allocation has taken cached buffers back.
enum class Sweep { none, user, pool, all_pools };

// A request that is being served. When what it waits for may have come, it is served again from the start.
struct Call {
  ClientId client = 0;
  RequestId id = 0;
  wire::Call message;
  Nanos since = 0;
  std::uint64_t arrival = 0;  // Waiters are served in this order.
  Uid uid = 0;
  bool expired = false;  // Its client has said so.

  // An allocation's progress.
  Sweep swept = Sweep::none;
  bool missed = false;
  std::optional<wire::Failure> system_refusal;
};

struct Wait {
  Topic topic;
  Nanos until = kNever;
  // If not 0, it stands in line with its user's calls that want the same amount. Only the first of a line is woken, and
  // the next when that has left: what one cannot have, those behind it cannot have either.
  std::uint64_t amount = 0;
};

// The calls that wait. They are not part of the State: a client sends them again when its connection breaks.
class Waits {
 public:
  void park(Call call, Wait wait);
  void wake(const Topic& topic);
  // The same, and tells them why their segment could not be had.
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
