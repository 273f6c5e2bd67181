#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "base/time.hpp"
#include "broker/state/channel_records.hpp"
#include "shared/ledger.hpp"
#include "wire/messages.hpp"

// Every change to the broker's state is one of these. Applying them in order to an empty State rebuilds it, with no
// decision left to make: each carries the ids and places that were chosen.
namespace tensord::broker {

// Clients, segments, ranges, buffers and changes draw their ids from one counter, which never goes back.
using ClientId = std::uint64_t;
using SegmentId = std::uint64_t;
using RangeId = std::uint64_t;
using BufferId = std::uint64_t;
using ChangeId = std::uint64_t;
using PoolId = std::uint32_t;
using RequestId = std::uint64_t;
using Uid = std::uint32_t;
using shared::HoldId;

// Who is at the other end of a connection, by the kernel's word.
struct Peer {
  Uid uid = 0;
  std::vector<std::uint32_t> gids;
  std::int32_t pid = 0;
  std::string command;

  bool operator==(const Peer&) const = default;
};

struct Part {
  BufferId buffer = 0;
  bool writable = false;

  bool operator==(const Part&) const = default;
};

// What a name, a ticket or a gradient holds.
struct StoredValue {
  std::vector<Part> parts;
  wire::Content content;
  Uid owner = 0;

  bool operator==(const StoredValue&) const = default;
};

struct Name {
  StoredValue value;
  std::uint64_t revision = 0;
  Nanos since = 0;
  Nanos expiry = kNever;
  bool evictable = false;
  Nanos used = 0;  // When it was last put or got, if it may leave memory.
  bool persistent = false;

  [[nodiscard]] bool may_leave_memory() const { return evictable || persistent; }
  bool operator==(const Name&) const = default;
};

// The name that had a buffer last, and was replaced or removed while a client held that. It is only for reports.
struct FormerName {
  std::string name;
  std::uint64_t revision = 0;
  std::uint64_t pools = 0;  // A bit for each that its value lay in.

  bool operator==(const FormerName&) const = default;
};

// A name's value on a pool's disk. It is frozen, and either persistent or evictable.
struct Copy {
  PoolId pool = 0;
  std::uint64_t revision = 0;
  Uid owner = 0;
  std::vector<std::uint64_t> lengths;  // Of its parts.
  wire::Content content;
  Nanos since = 0;  // From before the machine started, it has wrapped around.
  Nanos expiry = kNever;
  bool persistent = false;
  Nanos used = 0;  // When the name was last used, as of when it left memory.

  bool operator==(const Copy&) const = default;
};

// What one change of a disk does for one name.
struct ChangeItem {
  std::string name;
  std::optional<Name> entry;  // The name's value afterwards. Its buffers are held meanwhile.
  bool writes = false;        // Whether that value goes to the disk.
  std::uint64_t erases = 0;   // The revision of a copy that goes, or 0.

  bool operator==(const ChangeItem&) const = default;
};

// One transaction on a pool's disk. It is in the journal before it starts, so that the next daemon can do it again.
struct Change {
  enum class Kind : std::uint8_t {
    request,  // The names change once it is durable, and `answer` then goes to the client.
    spill,    // The names are written, and then leave memory.
    drop,     // The copies are gone already, and the disk follows. It is tried again until it succeeds.
  };

  Kind kind = Kind::request;
  PoolId pool = 0;
  std::vector<ChangeItem> items;
  ClientId client = 0;
  RequestId request = 0;
  wire::Result answer;
  std::vector<HoldId> frozen;  // The client's holds that become writable again if it fails.

  bool operator==(const Change&) const = default;
};

struct Ticket {
  StoredValue value;
  Nanos expiry = 0;
  std::uint32_t claims = 0;
  // If there is a sponsor, the ticket has no expiry until that has ended, and then lasts `ttl`.
  ClientId sponsor = 0;
  Nanos ttl = 0;

  bool operator==(const Ticket&) const = default;
};

// A buffer, and one of the base tensors in it.
using GradientKey = std::pair<BufferId, std::uint32_t>;

// Only in a snapshot: what has been used, and is therefore never used again.
struct CountersRaised {
  std::uint64_t last_id;
  std::uint64_t last_revision;
};

struct ClientAdded {
  ClientId client;
  Peer peer;
  std::string secret;
  std::uint32_t lock_token;
  Nanos since;
  bool knows_sparse = false;  // It has the feature "sparse".
};
// The child is getting its parent's holds, over several events.
struct ForkBegun {
  ClientId child;
  ClientId parent;
};
struct ForkFinished {
  ClientId child;
};
struct PeerChanged {
  ClientId client;
  Peer peer;
};
// The one-way request with this number on its lifeline has been handled.
struct NoticeTaken {
  ClientId client;
  std::uint64_t number;
};
// Its holds and elections have ended before.
struct ClientRemoved {
  ClientId client;
};

// Asks the server to create the segment and, unless it is sparse, to commit it.
struct SegmentAdded {
  SegmentId segment;
  PoolId pool;
  std::uint64_t size;
  bool sparse = false;
  std::optional<Uid> maker{};
};
struct SegmentCommitted {
  SegmentId segment;
};
// Only in a snapshot: it is no longer all zeros.
struct SegmentUsed {
  SegmentId segment;
  std::uint64_t up_to = UINT64_MAX;
};
// A dead writer's work may still land in it, so none of it is given out again.
struct SegmentTainted {
  SegmentId segment;
};
// Asks the server to give it back to the system.
struct SegmentRetired {
  SegmentId segment;
  PoolId pool;
};

// Asks the server to commit a range of a sparse segment. In a snapshot, one with an id of 0 is committed already.
struct RangeAdded {
  RangeId range;
  SegmentId segment;
  std::uint64_t offset;
  std::uint64_t size;
};
struct RangeCommitted {
  RangeId range;
  SegmentId segment;
};
// A range that was being committed, or for an id of 0 one that is unused, becomes a hole.
struct RangeRetired {
  RangeId range;
  SegmentId segment;
  std::uint64_t offset;
  std::uint64_t size;
  bool punch;  // Asks the server to give its pages back to the system.
};
// See Segment::lockers.
struct SegmentLocked {
  SegmentId segment;
  ClientId client;
  bool exactly;
};
struct SegmentUnlocked {
  SegmentId segment;
  ClientId client;
};

// The client wants to hear when this imported segment has been retired.
struct ImportWatched {
  ClientId client;
  SegmentId segment;
};
struct ImportForgotten {
  ClientId client;
  SegmentId segment;
};

struct BufferAdded {
  BufferId buffer;
  SegmentId segment;
  std::uint64_t offset;
  std::uint64_t size;
  std::uint64_t length;
  Uid charged_to;
  std::uint32_t cell;
};
// Its client has reused it from its cache for another length.
struct LengthChanged {
  BufferId buffer;
  std::uint64_t length;
};
// With a revision of 0, it has none any more.
struct FormerNameSet {
  BufferId buffer;
  FormerName entry;
};
struct BufferFreed {
  BufferId buffer;
};

struct HoldAdded {
  ClientId client;
  HoldId hold;
  Part part;
  Nanos since = 0;
};
struct HoldChanged {
  ClientId client;
  HoldId hold;
  bool writable;
};
struct HoldDropped {
  ClientId client;
  HoldId hold;
};
// Only in a snapshot: the last hold of a slot that is free.
struct SlotUsed {
  ClientId client;
  HoldId hold;
};

struct NameSet {
  std::string name;
  Name entry;
};
struct NameUsed {
  std::string name;
  Nanos when;
};
struct NameRemoved {
  std::string name;
};
struct MakerElected {
  std::string name;
  ClientId client;
};
struct MakerRemoved {
  std::string name;
};

struct CopySet {
  std::string name;
  Copy entry;
};
struct CopyUsed {
  std::string name;
  Nanos when;
};
struct CopyRemoved {
  std::string name;
};
// The state has all of the disk's copies, for as long as its catalogue is marked with this number.
struct DiskVisited {
  PoolId pool;
  std::uint64_t visit;
};
// The user has put the name while the disk's catalogue was unread. An empty name stands for more than are noted.
struct PutNoted {
  PoolId pool;
  std::string name;
  Uid uid;
};
// Asks the server to carry it out.
struct ChangeBegun {
  ChangeId change;
  Change entry;
};
struct ChangeEnded {
  ChangeId change;
};
// The buffer is for the next part of the copy with this revision.
struct FetchExtended {
  std::uint64_t revision;
  BufferId buffer;
};
struct FetchEnded {
  std::uint64_t revision;
};

struct TicketAdded {
  std::string ticket;
  Ticket entry;
};
struct TicketClaimed {
  std::string ticket;
};
struct TicketExpirySet {
  std::string ticket;
  Nanos expiry;
};
// One of the tickets of a sponsor that has ended was claimed, so the others get their time to live again.
struct TicketsRenewed {
  ClientId sponsor;
  Nanos at;
};
struct TicketRemoved {
  std::string ticket;
};

struct GradientSet {
  GradientKey key;
  StoredValue value;
};
struct GradientRemoved {
  GradientKey key;
};

// A reply that a retry of its request gets again.
struct AnswerKept {
  ClientId client;
  RequestId request;
  wire::Result result;
};
struct AnswerForgotten {
  ClientId client;
  RequestId request;
};

// A new kind needs a line in journal/fields.hpp, and what it adds to the state one in snapshot.cpp.
using Record =
    std::variant<ClientAdded, PeerChanged, ClientRemoved, SegmentAdded, SegmentCommitted, SegmentTainted,
                 SegmentRetired, BufferAdded, LengthChanged, BufferFreed, HoldAdded, HoldChanged, HoldDropped, NameSet,
                 NameUsed, NameRemoved, MakerElected, MakerRemoved, TicketAdded, TicketClaimed, TicketExpirySet,
                 TicketRemoved, GradientSet, GradientRemoved, AnswerKept, AnswerForgotten, CountersRaised, NoticeTaken,
                 SegmentUsed, SlotUsed, TicketsRenewed, EndAdded, EndRemoved, LinkAdded, LinkLeft, LinkRemoved,
                 LoanPinned, LoanUnpinned, BufferRecharged, ImportWatched, ImportForgotten, ForkBegun, ForkFinished,
                 PutNoted, FormerNameSet, RangeAdded, RangeCommitted, RangeRetired, SegmentLocked, SegmentUnlocked,
                 CopySet, CopyUsed, CopyRemoved, DiskVisited, ChangeBegun, ChangeEnded, FetchExtended, FetchEnded>;

}  // namespace tensord::broker
