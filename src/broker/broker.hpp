#pragma once

#include <functional>
#include <unordered_map>

#include "base/sizes.hpp"
#include "broker/leftovers.hpp"
#include "broker/metrics_snapshot.hpp"
#include "broker/pool_config.hpp"
#include "broker/state/state.hpp"
#include "broker/user_limits.hpp"
#include "broker/waits.hpp"

namespace tensord::shared {
class ControlCell;
}

namespace tensord::broker {

inline constexpr std::uint64_t kDescriptorsPerClient = 3;

struct Settings {
  std::vector<PoolConfig> pools;
  // Each pool's control table, kMaxCells long.
  std::vector<shared::ControlCell*> control_tables;
  Uid daemon_uid = 0;
  // Pooled memory that has been unused for between one and two of these goes back to the system.
  Nanos linger = 30 * kSecond;
  // One for each segment and kDescriptorsPerClient for each client.
  std::uint64_t descriptors = 1024;
  UserLimits limits;
  // If set, it is shown each call that has waited before that is served again, and null afterwards.
  std::function<void(const Call*)> on_woken;
};

// Throws the refusal for the limit with this key in the config.
[[noreturn]] void refuse_at_limit(Uid uid, std::string_view amount, std::string_view key, std::string_view cure);

struct Answer {
  ClientId client = 0;
  RequestId request = 0;
  wire::Result result;
};

// What events have led to. The records come first: an answer may leave only after they have been acted on.
struct Output {
  std::vector<Record> records;
  std::vector<Answer> answers;
  // The ends whose links have changed. Wake them before a link that they may sleep on is removed.
  std::vector<EndId> wakes;
};

// What the server has found of the daemon before, besides its journal.
struct RecoveredResources {
  std::unordered_map<ClientId, shared::Ledger> ledgers;  // One for each client.
  std::map<LinkId, std::byte*> links;                    // Those whose memory had been made.
  // Segments that could not be had again, and segments that may be in use by someone who is no longer a client.
  std::set<SegmentId> lost;
  std::set<SegmentId> in_doubt;
};

// The daemon's decisions, with no I/O, clock or thread. Events and the time go in, records and answers come out.
// Besides its State it touches only the shared words of ledgers, control cells and links.
//
// The events that take a client throw Error where they refuse it, and have then changed nothing. A request is never
// refused by an exception but by an answer.
class Broker {
 public:
  explicit Broker(Settings settings);

  // The first event after a restart.
  void recover(State state, const RecoveredResources& remains, Nanos now);
  // Changes the shared words that could not be changed back. Call it when the output's records can no longer be lost.
  void publish();
  // Whether a one-way request from a lifeline is new. It must then be handled before the output is taken.
  bool take_one_way(ClientId client, std::uint64_t number);
  // For a Fork that does not get as far as fork_client().
  void fork_handled(ClientId parent, std::uint64_t number) { forks_handled_.emplace_back(parent, number); }

  ClientId add_client(const Peer& peer, const std::string& secret, shared::Ledger ledger, Nanos now);
  ClientId fork_client(ClientId parent, const wire::Fork& fork, shared::Ledger ledger, Nanos now);
  // A new connection for a client that exists.
  ClientId resume_client(const Peer& peer, const std::string& secret, Nanos now);
  void change_peer(ClientId client, const Peer& peer);
  // Its connection is gone, and so are its waits. Its holds stay.
  void disconnect(ClientId client) { waits_.drop_all(client); }
  // Its lifeline has closed.
  void remove_client(ClientId client, Nanos now);

  void handle(ClientId client, wire::Request request, Nanos now);
  // It has released something through its ledger.
  void handle_release_signal(ClientId client, Nanos now);
  void segment_committed(SegmentId segment, Nanos now);
  void segment_failed(SegmentId segment, const wire::Failure& failure, Nanos now);
  // The server has made or inherited the link's memory, which stays mapped until the link is removed.
  void attach_link(LinkId link, std::byte* memory);
  // Has every end ask for its links again, as after a restart or a change of rights.
  void tell_all_ends();
  // Call it when next_deadline() has come.
  void advance(Nanos now);
  // While it is not empty, whatever would take more of the daemon's memory is refused with this reason.
  void set_memory_shortage(std::string reason) { memory_shortage_ = std::move(reason); }
  // The same pools under new rules. What is already held stays, also beyond a limit or a right.
  void reconfigure(const std::vector<PoolConfig>& pools, const UserLimits& limits, Nanos linger, Nanos now);

  // Hash tables do not shrink by themselves.
  void shrink_tables();

  // For metrics. It is an event, because it collects releases first.
  MetricsSnapshot metrics(const Peer& asker, Nanos now);

  // With nothing unset.
  [[nodiscard]] UserLimits limits_of(const Peer& peer) const;
  // Given how many connections the server has already, with or without a client.
  void require_room_for_connection(const Peer& peer, std::uint64_t of_user, std::uint64_t in_all) const;
  [[nodiscard]] Nanos next_deadline() const;
  [[nodiscard]] wire::Welcome welcome(ClientId client) const;
  [[nodiscard]] bool may_write(ClientId client, PoolId pool) const { return may(peer_of(client), Right::write, pool); }
  [[nodiscard]] const State& state() const { return state_; }
  // The caller empties it.
  Output& output() { return output_; }

 private:
  enum class Right { read, write };
  using Outcome = std::variant<wire::Result, Wait>;

  // What a request adds, and must therefore be charged for.
  struct Charge {
    std::size_t holds = 0;
    std::uint64_t stored_bytes = 0;
    bool name = false;
    bool ticket = false;
  };

  struct Counters {
    std::uint64_t hits = 0;
    std::uint64_t misses = 0;
    std::uint64_t returned = 0;
    std::uint64_t evictions = 0;
  };

  struct EndCounts {
    std::uint64_t messages = 0;
    std::uint64_t dropped = 0;
  };

  // broker.cpp: events, and serving a call once.
  ClientId admit(const Peer& peer, const std::string& secret, shared::Ledger ledger);
  void commit(Record record);
  void begin_event(Nanos now);
  void finish_event();
  void run(Call call);
  void answer(const Call& call, wire::Result result);
  void cancel(ClientId client, RequestId request);
  [[nodiscard]] const Peer& peer_of(ClientId client) const { return state_.clients.at(client).peer; }
  void inherit_loans(ClientId parent, ClientId child, const wire::Fork& fork);
  [[nodiscard]] bool expired(const Call& call, Nanos timeout) const {
    return call.expired || now_ >= later_by(call.since, timeout);
  }
  static Outcome serve(Call& call, std::monostate unknown);
  static Outcome serve(Call& call, const wire::Hello& hello);
  static Outcome serve(Call& call, const wire::GetMetrics& get);
  static void take(ClientId client, const wire::Fork& fork);
  void take(ClientId client, const wire::Release& released);
  void take(ClientId client, const wire::Resign& resigned) { resign(client, resigned.name); }
  void take(ClientId client, const wire::Cancel& cancelled) { cancel(client, cancelled.id); }
  void take(ClientId client, const wire::Expire& overdue) { waits_.expire(client, overdue.id); }

  // rights.cpp: the one check and the one charge.
  [[nodiscard]] bool trusted(const Peer& peer) const { return peer.uid == 0 || peer.uid == settings_.daemon_uid; }
  [[nodiscard]] bool may(const Peer& peer, Right right, PoolId pool) const;
  [[nodiscard]] bool may(const Peer& peer, Right right, const StoredValue& value) const;
  [[nodiscard]] bool may_in_any_pool(const Peer& peer, Right right) const;
  void require(const Call& call, Right right, PoolId pool) const;
  void require(const Call& call, Right right, const StoredValue& value) const;
  [[nodiscard]] std::optional<PoolId> pool_with_prefix_of(const std::string& name) const;
  void require_control_of_name(const Call& call, const std::string& name) const;
  void charge(const Call& call, Charge charge) const;

  // limits.cpp: clients and descriptors.
  void require_some_right(const Peer& peer) const;
  void require_room_for_client(const Peer& peer, bool forked, std::uint64_t holds) const;
  [[noreturn]] void refuse_client() const;
  [[nodiscard]] std::uint64_t descriptors_in_use() const;
  [[nodiscard]] bool descriptors_allow(std::uint64_t more) const;
  [[nodiscard]] std::uint64_t descriptors_of(Uid uid) const;

  // holds.cpp: holds, ledgers, and the end of a buffer's life.
  [[nodiscard]] const Hold& hold_of(const Call& call, HoldId hold) const;
  [[nodiscard]] wire::Grant describe(const Hold& hold) const;
  wire::Grant grant(ClientId client, Part part);
  wire::Found grant(const Call& call, const StoredValue& value, bool writable);
  StoredValue resolve(const Call& call, const wire::Value& value);
  wire::WritableElsewhere freeze(const Call& call, const std::vector<HoldId>& holds);
  void mark_shared(ClientId client, HoldId hold);
  void watch(ClientId client, HoldId hold);
  bool revoke(ClientId client, HoldId hold, shared::HoldWord seen);
  void release(ClientId client, HoldId hold);
  void drop_hold(ClientId client, HoldId hold, shared::HoldWord last);
  void unanchored(const StoredValue& value);
  void free_unheld_buffers();
  void collect_releases(ClientId client);
  void collect_releases_on(BufferId buffer, ClientId caller);
  void for_each_hold(ClientId client, const std::function<void(const Hold&)>& visit);
  Outcome serve(Call& call, const wire::Open& open);
  Outcome serve(Call& call, const wire::CountHolders& count);
  Outcome serve(Call& call, const wire::Reclaim& reclaim);
  Outcome serve(Call& call, const wire::Freeze& request);

  // allocation.cpp: finding room.
  struct Spot {
    Place place;
    std::uint64_t size = 0;
  };
  Outcome serve(Call& call, const wire::Allocate& allocate);
  [[nodiscard]] bool is_small(PoolId pool, std::uint64_t length) const;
  [[nodiscard]] std::uint64_t least_size(PoolId pool, std::uint64_t length) const;
  [[nodiscard]] std::uint64_t slab_size(PoolId pool) const;
  [[nodiscard]] std::uint64_t quota_left(PoolId pool, Uid uid) const;
  [[nodiscard]] std::uint64_t room(PoolId pool) const;
  [[nodiscard]] std::uint64_t reserved_for_buffers(PoolId pool) const;
  [[nodiscard]] bool can_make_room(PoolId pool, std::uint64_t size) const;
  [[nodiscard]] std::optional<Spot> find_spot(PoolId pool, std::uint64_t length, Uid uid) const;
  wire::Grant add_buffer(ClientId client, const wire::Allocate& allocate, Spot spot);
  wire::Result grant_spot(const Call& call, const wire::Allocate& allocate, Spot spot);
  Wait add_segment(Call& call, const wire::Allocate& allocate);
  void take_back_cached(Call& call, PoolId pool, Sweep sweep);
  Outcome wait_for_room(const Call& call, const wire::Allocate& allocate, const std::string& shortage, bool elsewhere);

  // imports.cpp
  Outcome serve(Call& call, const wire::Import& import);
  Outcome serve(Call& call, const wire::AwaitReturns& await);
  [[nodiscard]] std::string shortage_for_import(const Call& call, const wire::Allocate& wanted) const;

  // retirement.cpp: giving memory back to the system.
  Outcome serve(Call& call, const wire::Trim& trim);
  void retire(SegmentId segment);
  void retire_empty_segments(PoolId pool);
  void start_aging();
  void age();

  // names.cpp
  Outcome serve(Call& call, const wire::Put& put);
  Outcome serve(Call& call, const wire::Get& get);
  Outcome serve(Call& call, const wire::Remove& remove);
  void resign(ClientId client, const std::string& name);

  // eviction.cpp
  void remove_name(const std::string& name);
  void expire_names();
  bool evict_for(const Call& call, const wire::Allocate& allocate, bool outside_pool);

  // tickets.cpp
  Outcome serve(Call& call, const wire::Share& share);
  Outcome serve(Call& call, const wire::Claim& claim);
  void remove_ticket(const std::string& ticket);
  void start_tickets_sponsored_by(ClientId sponsor);
  void expire_tickets();

  // gradients.cpp
  Outcome serve(Call& call, const wire::SetGradient& set);
  Outcome serve(Call& call, const wire::GetGradient& get);
  [[nodiscard]] bool leads_to(const StoredValue& gradient, BufferId buffer) const;
  void remove_gradients_of(BufferId buffer);

  // recovery.cpp
  void reconcile(ClientId client);
  void reconcile_loans();
  void taint(SegmentId segment);
  void remove_anchors_in(const std::set<SegmentId>& lost);

  // channels.cpp: ends and links.
  Outcome serve(Call& call, const wire::Join& join);
  Outcome serve(Call& call, const wire::Leave& leave);
  Outcome serve(Call& call, const wire::ListLinks& list);
  Outcome serve(Call& call, const wire::OpenLink& open);
  void require_right_to_join(const Call& call, const wire::Join& join) const;
  [[nodiscard]] bool may_block(const Peer& peer, PoolId pool) const;
  [[nodiscard]] bool may_link(const End& one, const End& other) const;
  [[nodiscard]] bool may_send_to(const Peer& sender, const Peer& receiver) const;
  [[nodiscard]] const End* find_end(ClientId client, EndId end) const;
  const End& end_of(const Call& call, EndId end) const;
  void tell(EndId end);
  void remove_end(EndId end);
  void leave_link(LinkId id, Side side);
  void leave_channels(ClientId client);
  void remove_link_if_done(LinkId id);
  std::vector<std::uint64_t> allowances_in(LaneId lane);
  [[nodiscard]] std::vector<std::uint64_t> charges_of(Uid uid) const;
  void review_allowances();

  // channel_reports.cpp
  Outcome serve(Call& call, const wire::ListChannels& list);
  wire::Channels channels_seen_by(const Peer& asker);
  void add_counts(EndCounts& counts, LinkId link, Side side) const;

  // loans.cpp: what messages hold.
  using LoanVisitor = std::function<void(const shared::Lane&, std::uint32_t index, const shared::LoanCopy&)>;
  Outcome serve(Call& call, const wire::Inspect& inspect);
  Outcome serve(Call& call, const wire::Borrow& borrow);
  [[nodiscard]] std::optional<shared::Lane> lane_of(LaneId lane) const;
  void for_each_loan(LaneId id, const LoanVisitor& visit) const;
  static bool is_lent(shared::HoldWord word);
  [[nodiscard]] bool has_lent_hold(ClientId client, BufferId buffer) const;
  [[nodiscard]] bool on_loan(LaneId lane, BufferId id) const;
  [[nodiscard]] bool is_on_loan_to(const Call& call, LaneId lane, BufferId buffer) const;
  [[nodiscard]] std::set<BufferId> buffers_on_loan(std::optional<ClientId> borrower = {}) const;
  [[nodiscard]] std::uint64_t pins_taken_by(ClientId client, BufferId buffer) const;
  void mark_all_shared(BufferId buffer);
  void pin(const Takeover& pin, std::uint64_t position);
  void unpin(const Takeover& pin);
  void pin_loans_of(ClientId lender, BufferId buffer);
  void pin_loans_in(LaneId lane, std::uint64_t last_position);
  void pin_loans_on(BufferId buffer);
  void collect_returns(ClientId client);
  void collect_all_returns();
  void sweep_lanes();
  void end_relay(LaneId lane, std::uint32_t loan, std::uint64_t position);
  void recharge(BufferId id);

  // reports.cpp
  Outcome serve(Call& call, const wire::ListNames& list);
  Outcome serve(Call& call, const wire::ListPools& list);
  Outcome serve(Call& call, const wire::ListClients& list);
  Outcome serve(Call& call, const wire::GetStatus& status);
  std::vector<wire::PoolRecord> pool_records();
  [[nodiscard]] bool sees_holder(const Peer& asker, Uid holder, PoolId pool) const;
  [[nodiscard]] wire::ClientRecord describe(ClientId id,
                                            const std::function<bool(BufferId, const Buffer&)>& counts) const;
  [[nodiscard]] std::uint64_t length_in(const StoredValue& value, std::optional<PoolId> pool = {}) const;
  [[nodiscard]] std::string who_fills(PoolId pool, const Peer& asker) const;

  Settings settings_;
  State state_;
  Output output_;
  Nanos now_ = 0;

  // What a restarted daemon can do without, or gets back from the server.
  std::unordered_map<ClientId, shared::Ledger> ledgers_;
  Waits waits_;
  std::vector<Counters> counters_;
  std::vector<SegmentId> slab_on_its_way_;  // By pool, or 0.
  std::set<SegmentId> emptied_since_aging_;
  // Buffers that have lost their last holder during this event. A list, because a chain of gradients can be long.
  std::vector<BufferId> unheld_;
  // Lanes whose pins may have been returned, and whose links may be done, during this event.
  std::set<LaneId> lanes_to_sweep_;
  Leftovers::Memory link_memory_;
  Leftovers leftovers_{state_, link_memory_, lanes_to_sweep_};
  std::map<EndId, EndCounts> counts_of_gone_links_;
  // For each lane whose lender has been given allowances: the borrower's charges, by pool, that they rest on.
  std::map<LaneId, std::vector<std::uint64_t>> charges_told_;
  // For publish().
  std::vector<BufferId> cells_to_reset_;
  std::vector<std::tuple<LaneId, std::uint32_t, shared::LoanWord>> relays_ended_;
  std::vector<std::pair<ClientId, std::uint64_t>> forks_handled_;
  Nanos next_aging_ = kNever;
  std::uint64_t requests_ = 0;
  std::uint64_t names_expired_ = 0;
  std::string memory_shortage_;
};

}  // namespace tensord::broker
