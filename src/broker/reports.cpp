#include <algorithm>

#include "base/fail.hpp"
#include "base/text.hpp"
#include "broker/broker.hpp"
#include "wire/failure.hpp"

namespace tensord::broker {

using shared::HoldState;

Broker::Outcome Broker::serve(Call& call, const wire::ListNames& list) {
  constexpr std::size_t kPage = 512;
  wire::Names page;
  const std::set<std::string>& sorted = state_.sorted_names;
  auto entry = list.after < list.prefix ? sorted.lower_bound(list.prefix) : sorted.upper_bound(list.after);
  for (std::size_t seen = 0; entry != sorted.end() && entry->starts_with(list.prefix); ++entry) {
    const std::string& name = *entry;
    const Name& stored = state_.names.at(name);
    if (list.exact && name != list.prefix) break;
    if (!may(peer_of(call.client), Right::read, stored.value)) continue;
    const wire::Content& content = stored.value.content;
    page.names.push_back({.name = name,
                          .pool = state_.buffers.at(stored.value.parts.front().buffer).pool,
                          .revision = stored.revision,
                          .bytes = length_in(stored.value),
                          .writable = stored.value.parts.front().writable,
                          .owner = stored.value.owner,
                          .age = now_ - stored.since,
                          .content = {content.bundle, content.tensors, content.bundle ? "" : content.index},
                          .ttl = stored.expiry == kNever ? 0 : stored.expiry - now_,
                          .evictable = stored.evictable});
    if (++seen == kPage) {
      page.next = name;
      break;
    }
  }
  return page;
}

std::vector<wire::PoolRecord> Broker::pool_records() {
  for (const auto& entry : state_.clients) collect_releases(entry.first);
  collect_all_returns();
  free_unheld_buffers();
  const std::set<BufferId> lent = buffers_on_loan();

  std::vector<wire::PoolRecord> records;
  for (PoolId pool = 0; pool < settings_.pools.size(); ++pool) {
    const PoolConfig& config = settings_.pools[pool];
    const PoolUsage& usage = state_.pools[pool];
    records.push_back({.name = config.name,
                       .memory = static_cast<std::uint32_t>(config.memory),
                       .capacity_bytes = config.capacity,
                       .reserved_bytes = usage.reserved,
                       .used_bytes = usage.length_of_buffers,
                       .buffers = usage.cells.taken(),
                       .pooled_bytes = usage.unused + usage.gaps.bytes(),
                       .hits = counters_[pool].hits,
                       .misses = counters_[pool].misses,
                       .returned = counters_[pool].returned});
  }

  // What clients have done in their caches shows only in their ledgers.
  for (const auto& [client, ledger] : ledgers_) {
    for (PoolId pool = 0; pool < records.size(); ++pool) {
      if (!may_write(client, pool)) continue;
      records[pool].hits += ledger.header().counters[pool].hits.load(std::memory_order_relaxed);
      records[pool].returned += ledger.header().counters[pool].returned.load(std::memory_order_relaxed);
    }
    for_each_hold(client, [&, ledger = ledger](const Hold& hold) {
      const Buffer& buffer = state_.buffers.at(hold.part.buffer);
      if (buffer.daemon_refs > 0 || buffer.holds.size() > 1) return;
      wire::PoolRecord& record = records[buffer.pool];
      record.used_bytes -= buffer.length;
      if (ledger.read(hold.id).state == HoldState::in_use || lent.contains(hold.part.buffer)) {
        record.used_bytes += std::min(ledger.entry(hold.id).length.load(std::memory_order_relaxed), buffer.size);
      } else {
        record.pooled_bytes += buffer.size;
        --record.buffers;
      }
    });
  }

  for (wire::PoolRecord& record : records) {
    record.padding_bytes = record.reserved_bytes - record.used_bytes - record.pooled_bytes;
  }
  return records;
}

Broker::Outcome Broker::serve(Call& call, const wire::ListPools& /*list*/) {
  std::vector<wire::PoolRecord> records = pool_records();
  wire::Pools visible;
  for (PoolId pool = 0; pool < records.size(); ++pool) {
    wire::PoolRecord& record = records[pool];
    if (settings_.pools[pool].removed && record.reserved_bytes == 0) continue;
    if (may(peer_of(call.client), Right::read, pool)) visible.pools.push_back(std::move(record));
  }
  return visible;
}

// A pool's writers share its room, and must be able to tell who takes it.
bool Broker::sees_holder(const Peer& asker, Uid holder, PoolId pool) const {
  return asker.uid == holder || may(asker, Right::write, pool);
}

Broker::Outcome Broker::serve(Call& call, const wire::ListClients& list) {
  const Peer& asker = peer_of(call.client);
  std::set<BufferId> of_name;
  if (!list.holding.empty()) {
    const auto name = state_.names.find(list.holding);
    if (name == state_.names.end()) throw wire::no_such_name(list.holding);
    require(call, Right::read, name->second.value);
    for (const Part& part : name->second.value.parts) of_name.insert(part.buffer);
  }

  wire::Clients clients;
  for (const auto& [id, client] : state_.clients) {
    if (id == call.client) continue;
    const Uid uid = client.peer.uid;
    wire::ClientRecord record = describe(id, [&](BufferId number, const Buffer& buffer) {
      return (of_name.empty() || of_name.contains(number)) && sees_holder(asker, uid, buffer.pool);
    });
    if (record.buffers > 0 || (of_name.empty() && (trusted(asker) || uid == asker.uid))) {
      clients.clients.push_back(std::move(record));
    }
  }
  return clients;
}

Broker::Outcome Broker::serve(Call& /*call*/, const wire::GetStatus& /*status*/) {
  return wire::Status{.clients = state_.clients.size() - 1,
                      .names = state_.names.size(),
                      .tickets = state_.tickets.size(),
                      .waiting = waits_.size(),
                      .requests = requests_};
}

wire::ClientRecord Broker::describe(ClientId id, const std::function<bool(BufferId, const Buffer&)>& counts) const {
  const Client& client = state_.clients.at(id);
  wire::ClientRecord record{.id = id,
                            .pid = client.peer.pid,
                            .uid = client.peer.uid,
                            .command = client.peer.command,
                            .age = now_ - client.since};
  std::set<BufferId> counted = buffers_on_loan(id);
  for (const BufferId borrowed : counted) {
    const Buffer& buffer = state_.buffers.at(borrowed);
    if (!counts(borrowed, buffer)) continue;
    ++record.buffers;
    record.held_bytes += buffer.size;
  }
  for (const Hold& hold : client.holds) {
    if (!hold.live()) continue;
    const Buffer& buffer = state_.buffers.at(hold.part.buffer);
    if (!counts(hold.part.buffer, buffer)) continue;
    const HoldState seen = ledgers_.at(id).read(hold.id).state;
    if (seen == HoldState::cached) record.cached_bytes += buffer.size;
    if (seen != HoldState::in_use || counted.contains(hold.part.buffer)) continue;
    if (buffer.holds.size() > 1) counted.insert(hold.part.buffer);
    ++record.buffers;
    record.held_bytes += buffer.size;
  }
  return record;
}

std::uint64_t Broker::length_in(const StoredValue& value, std::optional<PoolId> pool) const {
  std::uint64_t bytes = 0;
  for (const Part& part : distinct_parts(value)) {
    const Buffer& buffer = state_.buffers.at(part.buffer);
    if (pool.value_or(buffer.pool) == buffer.pool) bytes += buffer.length;
  }
  return bytes;
}

// For one of the pool's writers, a sentence on its largest holders, or nothing if it has none.
std::string Broker::who_fills(PoolId pool, const Peer& asker) const {
  constexpr std::size_t kShown = 4;
  std::multimap<std::uint64_t, std::string, std::greater<>> largest;
  std::size_t holders = 0;
  const auto consider = [&](std::uint64_t bytes, const auto& label) {
    if (bytes == 0) return;
    ++holders;
    if (largest.size() == kShown && bytes <= largest.rbegin()->first) return;
    largest.emplace(bytes, label());
    if (largest.size() > kShown) largest.erase(std::prev(largest.end()));
  };

  for (const auto& entry : state_.names) {
    const StoredValue& value = entry.second.value;
    consider(length_in(value, pool), [&] {
      return may(asker, Right::read, value) ? cat("name ", quote(entry.first)) : cat("a name of user ", value.owner);
    });
  }
  const auto in_pool = [pool](BufferId /*id*/, const Buffer& buffer) { return buffer.pool == pool; };
  for (const auto& entry : state_.clients) {
    const Peer& peer = entry.second.peer;
    consider(describe(entry.first, in_pool).held_bytes,
             [&] { return cat("pid ", peer.pid, " ", quote(peer.command), " of user ", peer.uid); });
  }
  const auto consider_all = [&](const auto& values, const auto& value_of, const char* label) {
    std::uint64_t bytes = 0;
    for (const auto& entry : values) bytes += length_in(value_of(entry.second), pool);
    consider(bytes, [&] { return label; });
  };
  consider_all(
      state_.tickets, [](const Ticket& ticket) -> const StoredValue& { return ticket.value; }, "unclaimed tickets");
  consider_all(state_.gradients, std::identity(), "gradients");

  std::string text;
  for (const auto& [bytes, label] : largest)
    text += cat(text.empty() ? "" : ", ", label, " (", format_bytes(bytes), ")");
  if (holders > largest.size()) text += cat(" and ", holders - largest.size(), " more");
  return text.empty() ? "" : cat("It is held by ", text, ". ");
}

}  // namespace tensord::broker
