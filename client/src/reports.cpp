// The client's calls that describe the daemon and what it holds.

#include <algorithm>
#include <set>

#include "session/client_state.hpp"
#include "values/value_codec.hpp"
#include "wire/failure.hpp"
#include "wire/limits.hpp"

namespace tensord {

using detail::ClientState;
using detail::Session;

namespace {

void for_each_name(Session& session, wire::ListNames request, const std::function<void(wire::NameRecord&)>& visit) {
  do {
    auto page = session.ask<wire::Names>(request);
    for (wire::NameRecord& record : page.names) visit(record);
    request.after = std::move(page.next);
  } while (!request.after.empty());
}

void for_each_name(Session& session, std::string_view prefix, bool exact,
                   const std::function<void(wire::NameRecord&)>& visit) {
  wire::check_text(exact ? "name" : "prefix", prefix);
  for_each_name(session, {.prefix = std::string(prefix), .exact = exact}, visit);
}

// By buffer, each with its oldest hold.
std::map<std::uint64_t, wire::HoldRecord> buffers_held_by(Session& session, std::int32_t pid) {
  std::map<std::uint64_t, wire::HoldRecord> buffers;
  wire::ListHolds request{pid};
  do {
    auto page = session.ask<wire::HoldList>(request);
    for (wire::HoldRecord& hold : page.holds) {
      if (wire::HoldRecord& known = buffers[hold.buffer]; hold.age >= known.age) known = std::move(hold);
    }
    request = {pid, page.client, page.slot};
  } while (request.client != 0);
  return buffers;
}

NameDetails info_of(const Session& session, wire::NameRecord& record) {
  NameInfo info{.name = std::move(record.name),
                .pool = session.pools().at(record.pool).name,
                .revision = record.revision,
                .nbytes = record.bytes,
                .tensors = record.content.tensors,
                .is_bundle = record.content.bundle,
                .writable = record.writable,
                .owner = record.owner,
                .age = to_seconds(record.age),
                .ttl = record.ttl == 0 ? std::nullopt : std::optional(to_seconds(record.ttl)),
                .evictable = record.evictable};
  if (const std::optional<Layout> layout =
          record.content.bundle ? std::nullopt : detail::single_layout(record.content.index)) {
    info.dtype = layout->dtype();
    info.shape = layout->shape().to_vector();
  }
  return {std::move(info), !record.only_on_disk, record.persistent};
}

}  // namespace

bool Client::contains(std::string_view name) const {
  bool found = false;
  for_each_name(ClientState::of(*this).session(), name, true, [&](const wire::NameRecord&) { found = true; });
  return found;
}

std::vector<std::string> Client::names(std::string_view prefix) const {
  std::vector<std::string> names;
  for_each_name(ClientState::of(*this).session(), prefix, false,
                [&](wire::NameRecord& record) { names.push_back(std::move(record.name)); });
  return names;
}

std::vector<NameInfo> Client::list(std::string_view prefix) const {
  std::vector<NameDetails> all = list_details(prefix);
  return {std::make_move_iterator(all.begin()), std::make_move_iterator(all.end())};
}

NameInfo Client::info(std::string_view name) const { return details(name); }  // NOLINT(*-slicing)

std::vector<NameDetails> Client::list_details(std::string_view prefix) const {
  Session& session = ClientState::of(*this).session();
  std::vector<NameDetails> infos;
  for_each_name(session, prefix, false, [&](wire::NameRecord& record) { infos.push_back(info_of(session, record)); });
  return infos;
}

NameDetails Client::details(std::string_view name) const {
  Session& session = ClientState::of(*this).session();
  std::optional<NameDetails> info;
  for_each_name(session, name, true, [&](wire::NameRecord& record) { info = info_of(session, record); });
  if (!info) throw wire::no_such_name(name);
  return *info;
}

std::vector<PoolInfo> Client::pools() const {
  std::vector<PoolInfo> pools;
  for (wire::PoolRecord& pool : ClientState::of(*this).session().ask<wire::Pools>(wire::ListPools{}).pools) {
    const double allocations = static_cast<double>(pool.hits) + static_cast<double>(pool.misses);
    pools.push_back({std::move(pool.name), static_cast<Memory>(pool.memory), pool.capacity_bytes, pool.reserved_bytes,
                     pool.used_bytes, pool.buffers, pool.pooled_bytes, pool.padding_bytes, pool.hits, pool.misses,
                     pool.returned, allocations == 0 ? 0 : static_cast<double>(pool.hits) / allocations});
  }
  return pools;
}

std::vector<ClientInfo> Client::clients(std::string_view holding) const {
  wire::check_text("name", holding);
  std::vector<ClientInfo> clients;
  for (wire::ClientRecord& client :
       ClientState::of(*this).session().ask<wire::Clients>(wire::ListClients{std::string(holding)}).clients) {
    clients.push_back({client.id, client.pid, client.uid, std::move(client.command), client.buffers, client.held_bytes,
                       client.cached_bytes, to_seconds(client.age)});
  }
  return clients;
}

std::vector<HoldingInfo> Client::holdings(std::int32_t pid) const {
  Session& session = ClientState::of(*this).session();
  if (!session.has_feature(wire::kHoldings))
    fail(Code::unsupported, "this daemon is too old to list what a process holds; upgrade it");
  const std::map<std::uint64_t, wire::HoldRecord> buffers = buffers_held_by(session, pid);
  if (buffers.empty()) return {};

  std::map<std::pair<std::uint64_t, bool>, HoldingInfo> by_revision;
  const auto count = [&](const wire::HoldRecord& hold, const std::string& name, std::uint64_t revision, bool current) {
    HoldingInfo& info =
        by_revision.try_emplace({revision, current}, HoldingInfo{name, revision, current}).first->second;
    ++info.buffers;
    info.held_bytes += hold.bytes;
    info.age = std::max(info.age, to_seconds(hold.age));
  };
  std::set<std::uint64_t> named;
  for_each_name(session, {.held_by = pid}, [&](const wire::NameRecord& record) {
    for (const std::uint64_t buffer : std::set(record.held.begin(), record.held.end())) {
      const auto held = buffers.find(buffer);
      if (held == buffers.end()) continue;
      count(held->second, record.name, record.revision, true);
      named.insert(buffer);
    }
  });
  for (const auto& [buffer, hold] : buffers) {
    if (!named.contains(buffer)) count(hold, hold.former_name, hold.former_revision, false);
  }

  std::vector<HoldingInfo> infos;
  infos.reserve(by_revision.size());
  for (auto& [revision, info] : by_revision) infos.push_back(std::move(info));
  std::ranges::stable_sort(infos, std::greater<>(), &HoldingInfo::held_bytes);
  return infos;
}

std::string Client::metrics() const {
  return ClientState::of(*this).session().ask<wire::Metrics>(wire::GetMetrics{}).text;
}

Status Client::status() const {
  Session& session = ClientState::of(*this).session();
  auto status = session.ask<wire::Status>(wire::GetStatus{});
  return {status.pid,       std::move(status.version),
          session.socket(), to_seconds(status.uptime),
          status.clients,   status.names,
          status.tickets,   status.waiting,
          status.requests};
}

}  // namespace tensord
