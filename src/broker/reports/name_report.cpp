#include "broker/reports/name_report.hpp"

#include <algorithm>
#include <numeric>

namespace tensord::broker {
namespace {

wire::Content summary_of(const wire::Content& content) {
  return {content.bundle, content.tensors, content.bundle ? "" : content.index};
}

}  // namespace

Outcome NameReport::serve(Call& call, const wire::ListNames& list) const {
  constexpr std::size_t kPage = 512;
  constexpr std::size_t kSeenAtOnce = 2048;
  if (auto wait = disks_.await_catalogues()) return *wait;
  const State& state = context_.state();
  const Peer& asker = context_.peer_of(call.client);
  const std::vector<ClientId> holders = list.held_by != 0 ? clients_of(list.held_by) : std::vector<ClientId>();
  const auto record_for = [&](const std::string& name) {
    return list.held_by != 0 ? describe_if_held(name, asker, holders) : describe(name, asker);
  };
  wire::Names page;
  if (list.exact) {
    if (auto record = list.after < list.prefix ? record_for(list.prefix) : std::nullopt)
      page.names.push_back(std::move(*record));
    return page;
  }

  // It waits for another turn after many names that the asker may not read, since `next` must not be one of those.
  const std::string& after = std::max(list.after, call.listed_up_to);
  const auto first_in = [&](const auto& sorted) {
    return after < list.prefix ? sorted.lower_bound(list.prefix) : sorted.upper_bound(after);
  };
  auto in_memory = first_in(state.sorted_names);
  auto on_disk = first_in(state.disks.copies);
  for (std::size_t seen = 1; in_memory != state.sorted_names.end() || on_disk != state.disks.copies.end(); ++seen) {
    const bool has_copies = on_disk != state.disks.copies.end();
    const bool from_memory = in_memory != state.sorted_names.end() && (!has_copies || *in_memory <= on_disk->first);
    const std::string& name = from_memory ? *in_memory++ : on_disk->first;
    if (has_copies && on_disk->first == name) ++on_disk;
    if (!name.starts_with(list.prefix)) break;
    if (auto record = record_for(name)) {
      seen += record->held.size();
      page.names.push_back(std::move(*record));
    }
    if (page.names.size() < kPage && seen < kSeenAtOnce) continue;
    if (page.names.empty()) {
      call.listed_up_to = name;
      return context_.next_turn();
    }
    page.next = page.names.back().name;
    break;
  }
  return page;
}

std::vector<ClientId> NameReport::clients_of(std::int32_t pid) const {
  std::vector<ClientId> ids;
  for (const auto& [id, client] : context_.state().clients) {
    if (client.peer.pid == pid) ids.push_back(id);
  }
  return ids;
}

std::optional<wire::NameRecord> NameReport::describe_if_held(const std::string& key, const Peer& asker,
                                                             const std::vector<ClientId>& holders) const {
  const auto name = context_.state().names.find(key);
  if (name == context_.state().names.end()) return std::nullopt;
  std::vector<BufferId> held;
  for (const Part& part : name->second.value.parts) {
    const Buffer& buffer = context_.buffer(part.buffer);
    const auto is_seen_holding = [&](ClientId id) {
      const auto hold = buffer.holds.lower_bound({id, 0});
      return hold != buffer.holds.end() && hold->first == id &&
             access_.sees_holder(asker, context_.peer_of(id).uid, buffer.pool);
    };
    if (!buffer.holds.empty() && std::ranges::any_of(holders, is_seen_holding)) held.push_back(part.buffer);
  }
  std::optional<wire::NameRecord> record = held.empty() ? std::nullopt : describe(key, asker);
  if (record) record->held = std::move(held);
  return record;
}

std::optional<wire::NameRecord> NameReport::describe(const std::string& key, const Peer& asker) const {
  const State& state = context_.state();
  const Nanos now = context_.now();
  const auto ttl_of = [now](Nanos expiry) { return expiry == kNever ? 0 : expiry - now; };
  if (const auto found = state.names.find(key); found != state.names.end()) {
    const Name& name = found->second;
    if (!access_.may(asker, Right::read, name.value)) return std::nullopt;
    return wire::NameRecord{.name = key,
                            .pool = context_.buffer(name.value.parts.front().buffer).pool,
                            .revision = name.revision,
                            .bytes = state.length_of(name.value),
                            .writable = name.value.parts.front().writable,
                            .owner = name.value.owner,
                            .age = now - name.since,
                            .content = summary_of(name.value.content),
                            .ttl = ttl_of(name.expiry),
                            .evictable = name.evictable,
                            .persistent = name.persistent};
  }
  const Copy* copy = state.disks.copy_of(key);
  if (copy == nullptr || !access_.may(asker, Right::read, copy->pool)) return std::nullopt;
  return wire::NameRecord{.name = key,
                          .pool = copy->pool,
                          .revision = copy->revision,
                          .bytes = std::reduce(copy->lengths.begin(), copy->lengths.end()),
                          .owner = copy->owner,
                          .age = now - copy->since,
                          .content = summary_of(copy->content),
                          .ttl = ttl_of(copy->expiry),
                          .evictable = !copy->persistent,
                          .persistent = copy->persistent,
                          .only_on_disk = true};
}

}  // namespace tensord::broker
