#pragma once

#include <optional>
#include <string>
#include <variant>

#include "broker/state/records.hpp"

namespace tensord::broker {

// What a call can wait for.
struct Topic {
  enum class Kind { name, room, segment, sole_holder, returns, pools };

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
  bool missed = false;  // It needed a new segment.
  std::optional<wire::Failure> system_refusal;
};

struct Wait {
  Topic topic;
  Nanos until = kNever;
  // If not 0, it stands in line with its user's calls that want the same amount. Only the first of a line is woken, and
  // the next when that has left: what one cannot have, those behind it cannot have either.
  std::uint64_t amount = 0;
};

// What a handler returns. It may also throw Error, which becomes the Failure that answers the call.
using Outcome = std::variant<wire::Result, Wait>;

}  // namespace tensord::broker
