#pragma once

#include <array>
#include <cstdint>
#include <string>

#include "base/time.hpp"
#include "shared/link.hpp"

// The channels' part of records.hpp. Ends and links draw their ids from the same counter as clients and buffers.
namespace tensord::broker {

using EndId = std::uint64_t;
using LinkId = std::uint64_t;
using shared::LaneId;
using shared::Side;

struct End {
  std::uint64_t client = 0;
  std::string channel;
  Side side = Side::sender;
  shared::LinkTerms terms;  // The part that this side sets.
  Nanos since = 0;
  bool ever_linked = false;
  std::string group;  // Empty unless it is a member.

  bool operator==(const End&) const = default;
};

// One side of a link. Once it has left, its end and its client may be gone.
struct Party {
  EndId end = 0;
  std::uint64_t client = 0;
  bool left = false;

  bool operator==(const Party&) const = default;
};

// It is closed once either side has left, and then lasts as long as one of its loans is taken over.
struct Link {
  Party sender;
  Party receiver;
  shared::LinkTerms terms;

  [[nodiscard]] const Party& party(Side side) const { return side == Side::sender ? sender : receiver; }
  [[nodiscard]] Side side_of(EndId end) const { return sender.end == end ? Side::sender : Side::receiver; }
  [[nodiscard]] bool closed() const { return sender.left || receiver.left; }
  bool operator==(const Link&) const = default;
};

// One buffer of a loan that the daemon keeps alive itself, because the lender may no longer do so.
struct Takeover {
  LaneId lane = 0;
  std::uint32_t loan = 0;
  std::uint64_t buffer = 0;

  auto operator<=>(const Takeover&) const = default;
};

struct EndAdded {
  EndId end;
  End entry;
};

// It has left its links before.
struct EndRemoved {
  EndId end;
};

struct LinkAdded {
  LinkId link;
  Link entry;
};

struct LinkLeft {
  LinkId link;
  Side side;
};

struct LinkRemoved {
  LinkId link;
};

// The daemon takes a loan over. If it has done so before, only the position changes. This record and the next keep the
// names that released journals are described with.
struct LoanPinned {
  Takeover pin;
  std::uint64_t position;
};

struct LoanUnpinned {
  Takeover pin;
};

// The user who sent it has let go, so it counts against the quota of one who keeps it.
struct BufferRecharged {
  std::uint64_t buffer;
  std::uint32_t charged_to;
};

}  // namespace tensord::broker
