#include "broker/state/snapshot.hpp"

#include <algorithm>

namespace tensord::broker {
namespace {

// About a millisecond's work.
constexpr std::size_t kRecordsAtOnce = 1024;

template <class Kind, class... Kinds>
constexpr bool kIsAmong = (std::is_same_v<Kind, Kinds> || ...);

BufferAdded record_of(BufferId id, const Buffer& buffer) {
  return {id, buffer.place.segment, buffer.place.offset, buffer.size, buffer.length, buffer.charged_to, buffer.cell};
}

void emit_hold(ClientId client, const Hold& hold, const Emit& emit) {
  if (hold.live()) emit(HoldAdded{client, hold.id, hold.part, hold.since});
  if (!hold.live() && hold.id != 0) emit(SlotUsed{client, hold.id});
}

// The unchanged entries of the table's next shard, or all that are left if it has only one.
template <class Key, class Value>
auto take_shard(const Table<Key, Value>& table, std::size_t& next,
                std::map<std::size_t, std::unordered_set<Key>>& changed) {
  std::vector<const typename Table<Key, Value>::value_type*> entries;
  const bool is_split = table.shards().size() > 1;
  for (const auto& entry : table.shards()[is_split ? next : 0]) {
    const std::size_t shard = is_split ? next : table.shard_of(entry.first);
    const auto keys = changed.find(shard);
    if (shard >= next && (keys == changed.end() || !keys->second.contains(entry.first))) entries.push_back(&entry);
  }
  next = is_split ? next + 1 : table.kShards;
  changed.erase(changed.begin(), changed.lower_bound(next));
  return entries;
}

// Freeing all of a large set at once would be a pause. Returns whether it is empty.
template <class Set>
bool erase_some(Set& set) {
  for (std::size_t count = 0; count < kRecordsAtOnce && !set.empty(); ++count) set.erase(set.begin());
  return set.empty();
}

}  // namespace

std::shared_ptr<Snapshot> Snapshot::begin(const State& state) {
  auto begun = std::make_shared<Snapshot>(state);
  state.watcher.current = begun;
  return begun;
}

Snapshot::Snapshot(const State& state) : state_(state), last_id_(state.last_id) {
  set_aside_memory();
  set_aside_clients();
  set_aside_the_rest();
}

void Snapshot::set_aside_memory() {
  std::deque<Record>& records = set_aside_[kMemory];
  records.emplace_back(CountersRaised{state_.last_id, state_.last_revision});
  for (const auto& [id, segment] : state_.segments) {
    records.emplace_back(SegmentAdded{id, segment.pool, segment.size, segment.sparse, segment.maker});
    if (segment.committed) records.emplace_back(SegmentCommitted{id});
    if (segment.used_up_to != 0) records.emplace_back(SegmentUsed{id, segment.used_up_to});
    for (const Range& run : state_.pools[segment.pool].sparse.committed.in_segment(id))
      records.emplace_back(RangeAdded{0, id, run.place.offset, run.size});
  }
  for (const PoolUsage& pool : state_.pools) {
    for (const auto& [id, range] : pool.sparse.pending)
      records.emplace_back(RangeAdded{id, range.place.segment, range.place.offset, range.size});
  }
}

void Snapshot::set_aside_clients() {
  std::deque<Record>& records = set_aside_[kClients];
  for (const auto& [id, client] : state_.clients) {
    records.emplace_back(
        ClientAdded{id, client.peer, client.secret, client.lock_token, client.since, client.knows_sparse});
    if (client.last_one_way != 0) records.emplace_back(NoticeTaken{id, client.last_one_way});
    for (const SegmentId segment : client.imports) records.emplace_back(ImportWatched{id, segment});
    for (const auto& [request, result] : client.answers) records.emplace_back(AnswerKept{id, request, result});
  }
  for (const auto& [child, parent] : state_.forks) records.emplace_back(ForkBegun{child, parent});
  for (const auto& [id, segment] : state_.segments) {
    if (segment.tainted) records.emplace_back(SegmentTainted{id});
    for (const auto& [client, exactly] : segment.lockers) records.emplace_back(SegmentLocked{id, client, exactly});
  }
}

void Snapshot::set_aside_the_rest() {
  std::deque<Record>& records = set_aside_[kRest];
  for (const auto& [name, client] : state_.makers) records.emplace_back(MakerElected{name, client});
  for (const auto& [sponsor, at] : state_.last_claims) records.emplace_back(TicketsRenewed{sponsor, at});
  for (const auto& [key, value] : state_.gradients) records.emplace_back(GradientSet{key, value});
  for (const auto& [buffer, name] : state_.former_names) records.emplace_back(FormerNameSet{buffer, name});

  const ChannelState& channels = state_.channels;
  for (const auto& [id, end] : channels.ends) records.emplace_back(EndAdded{id, end});
  for (const auto& [id, link] : channels.links) records.emplace_back(LinkAdded{id, link});
  for (const auto& [takeover, position] : channels.takeovers) records.emplace_back(LoanPinned{takeover, position});

  for (PoolId pool = 0; pool < state_.pools.size(); ++pool) {
    if (const std::uint64_t visit = state_.pools[pool].disk.visit; visit != 0)
      records.emplace_back(DiskVisited{pool, visit});
    for (const auto& [name, uid] : state_.pools[pool].disk.put_meanwhile)
      records.emplace_back(PutNoted{pool, name, uid});
  }
  for (const auto& [id, change] : state_.disks.changes) records.emplace_back(ChangeBegun{id, change});
  for (const auto& [revision, buffers] : state_.disks.fetches) {
    for (const BufferId buffer : buffers) records.emplace_back(FetchExtended{revision, buffer});
  }
}

void Snapshot::before(const Record& record) {
  const auto keep = [&]<class Kind>(const Kind& change) {
    if constexpr (kIsAmong<Kind, LengthChanged, BufferFreed, BufferRecharged>) {
      before_buffer(change.buffer);
    } else if constexpr (kIsAmong<Kind, HoldAdded, HoldChanged, HoldDropped>) {
      before_hold(change.client, change.hold);
    } else if constexpr (kIsAmong<Kind, NameSet, NameRemoved>) {
      before_name(change.name);
    } else if constexpr (kIsAmong<Kind, TicketAdded, TicketClaimed, TicketExpirySet, TicketRemoved>) {
      before_entry<TicketAdded>(kTickets, state_.tickets, change.ticket);
    } else if constexpr (kIsAmong<Kind, CopySet, CopyRemoved>) {
      before_entry<CopySet>(kCopies, state_.disks.copies, change.name);
    }
  };
  std::visit(keep, record);
}

void Snapshot::before_buffer(BufferId id) {
  const std::size_t shard = state_.buffers.shard_of(id);
  const bool is_passed = section_ > kBuffers || (section_ == kBuffers && shard < next_shard_);
  if (is_passed || id > last_id_ || !changed_buffers_[shard].insert(id).second) return;
  set_aside_[kBuffers].emplace_back(record_of(id, state_.buffers.at(id)));
}

void Snapshot::before_hold(ClientId client, HoldId hold) {
  const Slot slot{client, shared::slot_of(hold)};
  const bool is_passed = section_ > kHolds || (section_ == kHolds && (table_is_done_ || slot < next_slot_));
  if (is_passed || client > last_id_ || !changed_slots_.insert(slot).second) return;
  const std::vector<Hold>& holds = state_.clients.at(client).holds;
  if (slot.second < holds.size())
    emit_hold(client, holds[slot.second], [this](const Record& record) { set_aside_[kHolds].push_back(record); });
}

void Snapshot::before_name(const std::string& key) {
  const std::size_t shard = state_.names.shard_of(key);
  const bool is_passed = section_ > kNames || (section_ == kNames && shard < next_shard_);
  if (is_passed || !changed_names_[shard].insert(key).second) return;
  if (const auto found = state_.names.find(key); found != state_.names.end())
    set_aside_[kNames].emplace_back(NameSet{key, found->second});
}

template <class Set, class Entries>
void Snapshot::before_entry(Section section, const Entries& entries, const std::string& key) {
  if (section_ > section || (section_ == section && (table_is_done_ || (last_key_ && key <= *last_key_)))) return;
  if (!changed_keys_.at(section).insert(key).second) return;
  if (const auto found = entries.find(key); found != entries.end())
    set_aside_.at(section).emplace_back(Set{key, found->second});
}

bool Snapshot::emit_some(const Emit& emit) {
  if (!table_is_done_) {
    table_is_done_ = section_ == kBuffers   ? emit_buffers(emit)
                     : section_ == kHolds   ? emit_holds(emit)
                     : section_ == kNames   ? emit_names(emit)
                     : section_ == kTickets ? emit_in_order<TicketAdded>(state_.tickets, emit)
                     : section_ == kCopies  ? emit_in_order<CopySet>(state_.disks.copies, emit)
                                            : true;
    return false;
  }
  std::deque<Record>& records = set_aside_.at(section_);
  for (std::size_t count = 0; count < kRecordsAtOnce && !records.empty(); ++count) {
    emit(records.front());
    records.pop_front();
  }
  if (!records.empty()) return false;
  if (!erase_some(changed_keys_.at(section_))) return false;
  if (section_ == kHolds && !erase_some(changed_slots_)) return false;
  section_ = static_cast<Section>(section_ + 1);
  table_is_done_ = false;
  next_shard_ = 0;
  last_key_.reset();
  return section_ == kEnd;
}

bool Snapshot::emit_buffers(const Emit& emit) {
  auto entries = take_shard(state_.buffers, next_shard_, changed_buffers_);
  // That is about the order of their places, in which the gaps between them are quickest to rebuild.
  std::ranges::sort(entries, {}, [](const auto* entry) { return entry->first; });
  for (const auto* entry : entries) {
    if (entry->first <= last_id_) emit(record_of(entry->first, entry->second));
  }
  return next_shard_ == state_.buffers.kShards;
}

bool Snapshot::emit_holds(const Emit& emit) {
  std::size_t count = 0;
  for (auto next = state_.clients.lower_bound(next_slot_.first); next != state_.clients.end(); ++next) {
    const auto& [id, client] = *next;
    if (id > last_id_) break;
    if (id != next_slot_.first) next_slot_ = {id, 0};
    for (; next_slot_.second < client.holds.size(); ++next_slot_.second) {
      if (count++ == kRecordsAtOnce) return false;
      if (!changed_slots_.contains(next_slot_)) emit_hold(id, client.holds[next_slot_.second], emit);
    }
  }
  return true;
}

bool Snapshot::emit_names(const Emit& emit) {
  // One record for all, whose strings keep their memory.
  Record record = NameSet{};
  for (const auto* entry : take_shard(state_.names, next_shard_, changed_names_)) {
    std::get<NameSet>(record).name = entry->first;
    std::get<NameSet>(record).entry = entry->second;
    emit(record);
  }
  return next_shard_ == state_.names.kShards;
}

template <class Set, class Entries>
bool Snapshot::emit_in_order(const Entries& entries, const Emit& emit) {
  auto next = last_key_ ? entries.upper_bound(*last_key_) : entries.begin();
  for (std::size_t count = 0; count < kRecordsAtOnce && next != entries.end(); ++count, ++next) {
    if (!changed_keys_.at(section_).contains(next->first)) emit(Set{next->first, next->second});
    last_key_ = next->first;
  }
  return next == entries.end();
}

void snapshot(const State& state, const Emit& emit) {
  for (Snapshot whole(state); !whole.emit_some(emit);) {
  }
}

}  // namespace tensord::broker
