#pragma once

#include <memory>
#include <optional>
#include <string>
#include <variant>

#include "broker/state/records.hpp"

namespace tensord::broker {

// What a call can wait for.
struct Topic {
  enum class Kind {
    name,
    room,     // In a pool.
    segment,  // For it, or for a range, to be committed.
    sole_holder,
    returns,
    pools,
    turn,          // Only for its time. It has done its share of work for one event.
    catalogues,    // For the disks' names to be known.
    disk,          // For a pool's to open.
    change,        // For it to end.
    changed_name,  // The same, and it fails if that change does and must be tried again.
    fetch,         // For the copy with a revision to be in memory.
    watch,         // For one of its names to change, or for its end.
  };

  Kind kind = Kind::name;
  std::uint64_t id = 0;  // Of the thing that it waits for.
  std::string name;

  auto operator<=>(const Topic&) const = default;
};

inline Topic topic_of_name(const std::string& name) { return {.kind = Topic::Kind::name, .name = name}; }

// No event tells of memory or descriptors that come free outside the pool, so an allocation short of them tries again.
inline constexpr Nanos kRoomRetryInterval = 250 * kMillisecond;

class Eviction;

// How widely an allocation has taken cached buffers back.
enum class Sweep { none, user, pool, all_pools };

// A request that is being served. When what it waits for may have come, it is served again from the start.
struct Call {
  ClientId client = 0;  // 0 for a fetch.
  RequestId id = 0;
  wire::Call message;
  Nanos since = 0;
  std::uint64_t arrival = 0;  // Waiters are served in this order.
  Uid uid = 0;
  bool expired = false;  // Its client has said so.

  // Why what it has waited for has failed.
  std::optional<wire::Failure> system_refusal;

  // An allocation's progress.
  Sweep swept = Sweep::none;
  bool missed = false;  // It needed new memory.
  std::shared_ptr<Eviction> eviction;
  // That of a trim, and of a listing.
  std::uint64_t trimmed = 0;
  std::string listed_up_to;
};

struct Wait {
  Topic topic;
  Nanos until = kNever;
  // If not 0, it stands in line with its user's calls that want the same amount. Only the first of a line is woken, and
  // the next when that has left: what one cannot have, those behind it cannot have either.
  std::uint64_t amount = 0;
};

// The call has begun a change of a disk, whose end answers it.
struct Deferred {};

// What a handler returns. It may also throw Error, which becomes the Failure that answers the call.
using Outcome = std::variant<wire::Result, Wait, Deferred>;

}  // namespace tensord::broker
