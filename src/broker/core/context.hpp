#pragma once

#include <unordered_map>

#include "broker/core/waits.hpp"
#include "broker/output.hpp"
#include "broker/settings.hpp"
#include "broker/state/state.hpp"

namespace tensord::broker {

// Totals for reports. They start again from zero with each daemon.
struct Counters {
  struct Pool {
    std::uint64_t hits = 0;
    std::uint64_t misses = 0;
    std::uint64_t returned = 0;
    std::uint64_t evictions = 0;
    std::uint64_t disk_writes = 0;
    std::uint64_t disk_reads = 0;
    std::uint64_t disk_drops = 0;
  };

  std::vector<Pool> pools;
  std::uint64_t requests = 0;
  std::uint64_t names_expired = 0;
};

// What every part of the broker works with during an event: the settings, the state, the time, the clients' ledgers,
// the waiting calls and the output. It decides nothing, and knows no part.
//
// Parts can only read the state. They change it through commit(), so no change can miss the journal.
class Context {
 public:
  using Ledgers = std::unordered_map<ClientId, shared::Ledger>;

  explicit Context(Settings settings);
  Context(const Context&) = delete;
  Context& operator=(const Context&) = delete;

  [[nodiscard]] const Settings& settings() const { return settings_; }
  [[nodiscard]] PoolId pool_count() const { return static_cast<PoolId>(settings_.pools.size()); }
  [[nodiscard]] const PoolConfig& config(PoolId pool) const { return settings_.pools[pool]; }
  void reconfigure(const std::vector<PoolConfig>& pools, const UserLimits& limits, Nanos linger);
  void await_pools() { settings_.pools_awaited = true; }
  void set_pools(std::vector<PoolConfig> pools, std::vector<shared::ControlCell*> control_tables);

  [[nodiscard]] const State& state() const { return state_; }
  [[nodiscard]] const ChannelState& channels() const { return state_.channels; }
  [[nodiscard]] const PoolUsage& usage(PoolId pool) const { return state_.pools[pool]; }
  [[nodiscard]] const Segment& segment(SegmentId id) const { return state_.segments.at(id); }
  [[nodiscard]] const Buffer& buffer(BufferId id) const { return state_.buffers.at(id); }
  [[nodiscard]] const Client& client(ClientId id) const { return state_.clients.at(id); }
  [[nodiscard]] const Peer& peer_of(ClientId id) const { return client(id).peer; }
  // For the next client, segment, buffer, end or link.
  [[nodiscard]] std::uint64_t next_id() const { return state_.last_id + 1; }
  // Applies the record to the state, and adds it to the output.
  void commit(Record record);
  // From now on it is shown each record before that is applied. Null for nobody.
  void show_records_to(Watcher* watcher) { watcher_ = watcher; }
  // Takes the state and the ledgers of the previous daemon.
  void restore(State state, Ledgers ledgers);
  void shrink_tables();

  [[nodiscard]] Nanos now() const { return now_; }
  void set_now(Nanos now) { now_ = now; }
  // For a call with more work than one event should take. It goes on as soon as others have been served.
  [[nodiscard]] Wait next_turn() const { return {{Topic::Kind::turn}, now_ + 1}; }
  [[nodiscard]] bool expired(const Call& call, Nanos timeout) const {
    return call.expired || now_ >= later_by(call.since, timeout);
  }

  [[nodiscard]] shared::Ledger ledger(ClientId client) const { return ledgers_.at(client); }
  [[nodiscard]] const Ledgers& ledgers() const { return ledgers_; }
  void attach_ledger(ClientId client, shared::Ledger ledger) { ledgers_[client] = ledger; }
  void detach_ledger(ClientId client) { ledgers_.erase(client); }
  [[nodiscard]] shared::ControlCell& control_cell(const Buffer& buffer) const;

  Waits& waits() { return waits_; }
  [[nodiscard]] const Waits& waits() const { return waits_; }
  Counters& counters() { return counters_; }
  [[nodiscard]] const Counters& counters() const { return counters_; }
  Output& output() { return output_; }
  // Has an end of a channel ask for its links again, unless it has gone.
  void tell(EndId end);

 private:
  Settings settings_;
  State state_;
  Watcher* watcher_ = nullptr;
  Nanos now_ = 0;
  Ledgers ledgers_;
  Waits waits_;
  Counters counters_;
  Output output_;
};

}  // namespace tensord::broker
