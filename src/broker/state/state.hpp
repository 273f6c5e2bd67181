#pragma once

#include <map>
#include <memory>
#include <optional>
#include <set>

#include "broker/state/channel_state.hpp"
#include "broker/state/disk_state.hpp"
#include "broker/state/slots.hpp"
#include "broker/state/sparse_space.hpp"
#include "broker/state/table.hpp"

namespace tensord::broker {

struct Hold {
  HoldId id = 0;  // It stays when the hold ends, so that the slot's next hold gets a new generation.
  Part part;      // No buffer while the slot is free.
  Nanos since = 0;

  [[nodiscard]] bool live() const { return part.buffer != 0; }
  bool operator==(const Hold&) const = default;
};

struct Client {
  Peer peer;
  std::string secret;
  std::uint32_t lock_token = 0;
  Nanos since = 0;
  std::vector<Hold> holds;  // By slot.
  Slots slots;
  std::set<std::string> making;
  std::map<RequestId, wire::Result> answers;
  std::uint64_t answer_bytes = 0;
  // For its ends, and for the links on which it receives: receivers must not use up a sender's limit.
  std::uint64_t channel_descriptors = 0;
  std::uint64_t last_one_way = 0;
  // The imported segments that it watches. Those that no longer exist are for it to hear of.
  std::set<SegmentId> imports;
  bool knows_sparse = false;
  std::set<SegmentId> locked_segments;  // See Segment::lockers.
  // By pool, the sizes of the buffers of all its holds.
  std::map<PoolId, std::uint64_t> held_bytes;

  [[nodiscard]] const Hold* find_hold(HoldId id) const;
  [[nodiscard]] HoldId next_hold() const;
  // `visit` may end the hold that it is given, but must not add one to this client.
  template <class Visit>
  void for_each_hold(Visit visit) const {
    for (const Hold& hold : holds) {
      if (hold.live()) visit(Hold(hold));
    }
  }
  bool operator==(const Client&) const = default;
};

struct Buffer {
  Place place;
  std::uint64_t size = 0;
  std::uint64_t length = 0;
  PoolId pool = 0;
  Uid charged_to = 0;
  std::uint32_t cell = 0;
  // Daemon references: the names, tickets, gradients, takeovers and work on disks that hold it.
  std::uint32_t daemon_refs = 0;
  std::uint32_t evictable_refs = 0;  // Those of them that are names which may leave memory.
  // The holds and daemon references through which it can be written. With none it is frozen.
  std::uint32_t writers = 0;
  std::set<std::pair<ClientId, HoldId>> holds;

  bool operator==(const Buffer&) const = default;
};

struct PoolUsage {
  std::uint64_t reserved = 0;
  std::uint64_t length_of_buffers = 0;
  // The dense segments without buffers, committed or not, and the ranges that are being committed.
  std::uint64_t unused = 0;
  // Those segments that are ready for use, by size.
  std::set<std::pair<std::uint64_t, SegmentId>> empty_segments;
  FreeRanges gaps;  // In slabs.
  SparseSpace sparse;
  Slots cells;  // One for each buffer.
  std::map<Uid, std::uint64_t> charged;
  std::uint64_t evictable_refs = 0;
  // The sizes of the buffers of the names that may leave memory.
  std::uint64_t evictable_bytes = 0;
  // The sizes of the buffers of all names, tickets and gradients, once for each of those.
  std::uint64_t stored_bytes = 0;
  DiskUsage disk;

  [[nodiscard]] std::uint64_t bytes_in_gaps() const {
    return gaps.bytes() + sparse.gaps.bytes() + sparse.kept_gaps.bytes();
  }
  bool operator==(const PoolUsage&) const = default;
};

// What counts against a user's limits.
struct UserUsage {
  std::uint64_t clients = 0;
  std::uint64_t holds = 0;
  std::uint64_t making = 0;
  std::uint64_t answer_bytes = 0;
  std::uint64_t names = 0;  // In memory or on a disk.
  std::uint64_t tickets = 0;
  // The dense ones that one of its buffers fills, and the sparse ones that it has had made for a large buffer or has
  // page-locked. Those made for small buffers are few, and belong to nobody.
  std::uint64_t segments = 0;
  std::uint64_t channel_descriptors = 0;

  bool operator==(const UserUsage&) const = default;
};

// Is shown each record before that is applied.
class Watcher {
 public:
  virtual void before(const Record& record) = 0;

 protected:
  ~Watcher() = default;
};

// It is no part of a state's value.
struct WatcherSlot {
  std::weak_ptr<Watcher> current;

  bool operator==(const WatcherSlot& /*other*/) const { return true; }
};

// Who made a record. One of the broker's own that does not fit the state is a bug. A journal may merely be damaged.
// A replay is a journal whose names are not sorted as they come, see Replay.
enum class Origin { broker, journal, replay };

// Everything that must outlive the daemon. Only apply() changes it, and derives all counts and indexes as it goes.
struct State {
  explicit State(std::size_t pool_count) : pools(pool_count) {}

  // Throws std::out_of_range for a record that names something missing, or takes something that is taken.
  void apply(const Record& record, Origin origin = Origin::journal);
  [[nodiscard]] UserUsage usage_of(Uid uid) const;
  // The bytes in its buffers, or in those of one pool.
  [[nodiscard]] std::uint64_t length_of(const StoredValue& value, std::optional<PoolId> pool = {}) const;
  // A bit for each pool that it lies in.
  [[nodiscard]] std::uint64_t pools_of(const StoredValue& value) const;
  [[nodiscard]] std::uint64_t name_count() const { return names.size() + disks.only_on_disk; }
  std::map<Uid, NamesByUse>& names_by_use(const Name& name) {
    return name.persistent ? persistent_names : evictable_names;
  }
  bool operator==(const State&) const = default;

  std::uint64_t last_id = 0;
  std::uint64_t last_revision = 0;
  std::vector<PoolUsage> pools;
  std::map<SegmentId, Segment> segments;
  Table<BufferId, Buffer> buffers;
  std::map<BufferId, FormerName> former_names;
  std::map<ClientId, Client> clients;
  std::map<std::string, ClientId> client_by_secret;
  Slots lock_tokens;                   // Each is its slot plus 1.
  std::map<ClientId, ClientId> forks;  // The parent of each child that does not have all its holds yet.
  Table<std::string, Name> names;      // Those in memory.
  std::set<std::string> sorted_names;
  std::set<std::pair<Nanos, std::string>> name_expiries;
  // By owner, if it has any.
  std::map<Uid, NamesByUse> evictable_names;
  std::map<Uid, NamesByUse> persistent_names;
  DiskState disks;
  std::map<std::string, ClientId> makers;
  std::map<std::string, Ticket> tickets;
  std::set<std::pair<Nanos, std::string>> ticket_expiries;
  std::set<std::pair<ClientId, std::string>> sponsored_tickets;
  // By sponsor that has ended, while it has tickets.
  std::map<ClientId, Nanos> last_claims;
  std::map<GradientKey, StoredValue> gradients;
  ChannelState channels;
  // The daemon's own memory that each user's names, tickets and gradients take.
  std::map<Uid, std::uint64_t> stored_bytes;
  std::map<Uid, UserUsage> users;
  mutable WatcherSlot watcher;
};

// Of PoolUsage::charged or State::stored_bytes, which leave out zeros.
std::uint64_t balance_of(const std::map<Uid, std::uint64_t>& balances, Uid uid);
// About what a value costs the daemon, kept under this key.
std::uint64_t stored_size(const StoredValue& value, std::size_t key_bytes);
std::uint64_t stored_size(const Copy& copy, std::size_t key_bytes);
// Of each of its parts.
std::vector<std::uint64_t> lengths_of(const State& state, const StoredValue& value);

// Each of its buffers once, writable if any of its parts is.
std::vector<Part> distinct_parts(const StoredValue& value);

}  // namespace tensord::broker
