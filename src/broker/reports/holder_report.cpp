#include "broker/reports/holder_report.hpp"

#include "base/fail.hpp"
#include "base/text.hpp"
#include "wire/failure.hpp"

namespace tensord::broker {

Outcome HolderReport::serve(Call& call, const wire::ListClients& list) const {
  const State& state = context_.state();
  const Peer& asker = context_.peer_of(call.client);
  std::set<BufferId> of_name;
  if (!list.holding.empty()) {
    const auto name = state.names.find(list.holding);
    if (const Copy* copy = state.disks.copy_of(list.holding); copy != nullptr && name == state.names.end()) {
      access_.require(call, Right::read, copy->pool);
      return wire::Clients{};
    }
    if (name == state.names.end()) throw wire::no_such_name(list.holding);
    access_.require(call, Right::read, name->second.value);
    for (const Part& part : name->second.value.parts) of_name.insert(part.buffer);
  }

  wire::Clients clients;
  for (const auto& [id, client] : state.clients) {
    if (id == call.client) continue;
    const Uid uid = client.peer.uid;
    wire::ClientRecord record = describe(id, [&](BufferId number, const Buffer& buffer) {
      return (of_name.empty() || of_name.contains(number)) && access_.sees_holder(asker, uid, buffer.pool);
    });
    if (record.buffers > 0 || (of_name.empty() && (access_.trusted(asker) || uid == asker.uid))) {
      clients.clients.push_back(std::move(record));
    }
  }
  return clients;
}

Outcome HolderReport::serve(Call& call, const wire::ListHolds& list) const {
  constexpr std::size_t kPage = 1024;
  if (list.pid <= 0) fail(Code::invalid_argument, "a pid is above 0, and ", list.pid, " is not");
  const State& state = context_.state();
  const Peer& asker = context_.peer_of(call.client);
  const std::uint64_t readable = access_.readable_pools(asker);
  wire::HoldList page;
  std::size_t seen = 0;
  for (auto next = state.clients.lower_bound(list.client); next != state.clients.end(); ++next) {
    const ClientId id = next->first;
    const Client& client = next->second;
    if (client.peer.pid != list.pid) continue;
    const auto add = [&](BufferId number, Nanos since) {
      const Buffer& buffer = context_.buffer(number);
      if (!access_.sees_holder(asker, client.peer.uid, buffer.pool)) return;
      wire::HoldRecord& record = page.holds.emplace_back(wire::HoldRecord{number, buffer.size, context_.now() - since});
      const auto former = state.former_names.find(number);
      if (former == state.former_names.end() || (former->second.pools & ~readable) != 0) return;
      record.former_name = former->second.name;
      record.former_revision = former->second.revision;
    };
    // The loans come after the last slot.
    for (std::uint32_t slot = id == list.client ? list.slot : 0; slot <= client.holds.size(); ++slot) {
      if (std::max(seen++, page.holds.size()) >= kPage) return wire::HoldList{std::move(page.holds), id, slot};
      if (slot == client.holds.size()) break;
      const Hold& hold = client.holds[slot];
      // A journal of format 1 does not say since when.
      if (hold.live() && context_.ledger(id).read(hold.id).state == shared::HoldState::in_use)
        add(hold.part.buffer, std::max(hold.since, client.since));
    }
    for (const BufferId borrowed : tracer_.buffers_on_loan(id)) add(borrowed, context_.now());
  }
  return page;
}

wire::ClientRecord HolderReport::describe(ClientId id,
                                          const std::function<bool(BufferId, const Buffer&)>& counts) const {
  const Client& client = context_.client(id);
  wire::ClientRecord record{.id = id,
                            .pid = client.peer.pid,
                            .uid = client.peer.uid,
                            .command = client.peer.command,
                            .age = context_.now() - client.since};
  std::set<BufferId> counted = tracer_.buffers_on_loan(id);
  for (const BufferId borrowed : counted) {
    const Buffer& buffer = context_.buffer(borrowed);
    if (!counts(borrowed, buffer)) continue;
    ++record.buffers;
    record.held_bytes += buffer.size;
  }
  client.for_each_hold([&](const Hold& hold) {
    const Buffer& buffer = context_.buffer(hold.part.buffer);
    if (!counts(hold.part.buffer, buffer)) return;
    const shared::HoldState seen = context_.ledger(id).read(hold.id).state;
    if (seen == shared::HoldState::cached) record.cached_bytes += buffer.size;
    if (seen != shared::HoldState::in_use || counted.contains(hold.part.buffer)) return;
    if (buffer.holds.size() > 1) counted.insert(hold.part.buffer);
    ++record.buffers;
    record.held_bytes += buffer.size;
  });
  return record;
}

std::string HolderReport::who_fills(PoolId pool, const Peer& asker) const {
  constexpr std::size_t kShown = 4;
  constexpr std::size_t kMostCompared = 4096;
  const State& state = context_.state();
  std::multimap<std::uint64_t, std::string, std::greater<>> largest;
  std::size_t holders = 0;
  const auto consider = [&](std::uint64_t bytes, const auto& label) {
    if (bytes == 0) return;
    ++holders;
    if (largest.size() == kShown && bytes <= largest.rbegin()->first) return;
    largest.emplace(bytes, label());
    if (largest.size() > kShown) largest.erase(std::prev(largest.end()));
  };

  const auto consider_all = [&](const auto& values, const auto& value_of, const char* label) {
    std::uint64_t bytes = 0;
    for (const auto& entry : values) bytes += state.length_of(value_of(entry.second), pool);
    consider(bytes, [&] { return label; });
  };
  // Nobody else is served meanwhile, and a client may retry a refused allocation at once.
  if (state.names.size() + state.tickets.size() + state.gradients.size() > kMostCompared) {
    consider(context_.usage(pool).stored_bytes, [] { return "many names or tickets"; });
  } else {
    for (const auto& entry : state.names) {
      const StoredValue& value = entry.second.value;
      consider(state.length_of(value, pool), [&] {
        return access_.may(asker, Right::read, value) ? cat("name ", quote(entry.first))
                                                      : cat("a name of user ", value.owner);
      });
    }
    consider_all(state.tickets, std::mem_fn(&Ticket::value), "unclaimed tickets");
    consider_all(state.gradients, std::identity(), "gradients");
  }
  const auto in_pool = [pool](BufferId /*id*/, const Buffer& buffer) { return buffer.pool == pool; };
  for (const auto& entry : state.clients) {
    const Peer& peer = entry.second.peer;
    // The quick sum has its cache in it, and each hold on a buffer.
    const auto held = entry.second.held_bytes.find(pool);
    const bool has_many = entry.second.holds.size() > kMostCompared && held != entry.second.held_bytes.end();
    consider(has_many ? held->second : describe(entry.first, in_pool).held_bytes,
             [&] { return cat("pid ", peer.pid, " ", quote(peer.command), " of user ", peer.uid); });
  }

  std::string text;
  for (const auto& [bytes, label] : largest) {
    text += cat(text.empty() ? "" : ", ", label, " (", format_bytes(bytes), ")");
  }
  if (holders > largest.size()) text += cat(" and ", holders - largest.size(), " more");
  return text.empty() ? "" : cat("It is held by ", text, ". ");
}

}  // namespace tensord::broker
