#pragma once

#include <deque>
#include <functional>
#include <unordered_set>

#include "broker/state/state.hpp"

namespace tensord::broker {

using Emit = std::function<void(const Record&)>;

// The records that rebuild a state as it was at one moment. They can be taken a thousand or so at a time while the
// state goes on changing: before an entry that is still to come is changed, its record is set aside. Only the times
// of last use may be later ones, which the records that follow the snapshot set in any case.
class Snapshot final : public Watcher {
 public:
  // The state must stay where it is until the last record has been emitted.
  static std::shared_ptr<Snapshot> begin(const State& state);
  explicit Snapshot(const State& state);

  // Returns whether that was the last of them.
  bool emit_some(const Emit& emit);
  void before(const Record& record) override;

 private:
  // In the order of their records, each of which needs those before it.
  enum Section { kMemory, kBuffers, kClients, kHolds, kNames, kTickets, kCopies, kRest, kEnd };
  using Slot = std::pair<ClientId, std::uint32_t>;

  // Keys of a Table, by its shards, so that they never have to be rehashed or freed all at once.
  template <class Key>
  using ByShard = std::map<std::size_t, std::unordered_set<Key>>;

  void set_aside_memory();
  void set_aside_clients();
  void set_aside_the_rest();

  void before_buffer(BufferId id);
  void before_hold(ClientId client, HoldId hold);
  void before_name(const std::string& key);
  template <class Set, class Entries>
  void before_entry(Section section, const Entries& entries, const std::string& key);

  // Each returns whether it has reached the end of its table.
  bool emit_buffers(const Emit& emit);
  bool emit_holds(const Emit& emit);
  bool emit_names(const Emit& emit);
  template <class Set, class Entries>
  bool emit_in_order(const Entries& entries, const Emit& emit);

  const State& state_;
  const std::uint64_t last_id_;
  Section section_ = kMemory;
  // How far the present section's table has been emitted.
  bool table_is_done_ = false;
  std::size_t next_shard_ = 0;
  Slot next_slot_;
  std::optional<std::string> last_key_;

  std::array<std::deque<Record>, kEnd> set_aside_;
  // The entries that have changed, and so must not be taken from the state.
  ByShard<BufferId> changed_buffers_;
  ByShard<std::string> changed_names_;
  std::set<Slot> changed_slots_;
  std::array<std::set<std::string>, kEnd> changed_keys_;
};

// All of them at once.
void snapshot(const State& state, const Emit& emit);

}  // namespace tensord::broker
