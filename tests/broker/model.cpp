#include "broker/model.hpp"

#include <algorithm>

#include "wire/request_traits.hpp"

namespace tensord::test {
namespace {

using Use = Model::Use;
using Count = Model::Count;

bool counts(const Model::Client& client, const Model::Hold& hold, Count count) {
  if (hold.use == Use::in_use || count == Count::all) return true;
  return count == Count::possible && (hold.use == Use::garbage || (hold.use == Use::released && client.owes_nudge));
}

bool includes(const broker::Principals& principals, const broker::Peer& peer) {
  const auto has = [](const auto& ids, std::uint32_t id) { return std::count(ids.begin(), ids.end(), id) != 0; };
  return peer.uid == 0 || principals.everyone || has(principals.uids, peer.uid) || has(principals.gids, peer.gids[0]);
}

std::uint64_t least_size(const memory::Traits& traits, std::uint64_t length) {
  const bool cut_from_slab = traits.divisible && !traits.foreign && length <= kMiB;
  return round_up(std::max<std::uint64_t>(length, 1), cut_from_slab ? kAlignment : traits.granule);
}

}  // namespace

// One request and its answer. Each operator checks the answer and makes the request's change.
struct Model::Turn {
  Model& model;
  ClientId id;
  Client& client;
  const wire::Result& result;
  Nanos waited;
  // Whether nothing has happened since, so that the segments are as the request saw them.
  bool last;

  [[nodiscard]] bool failed_with(Code code) const {
    const auto* failure = std::get_if<wire::Failure>(&result);
    return failure != nullptr && failure->code == static_cast<std::uint32_t>(code);
  }
  [[nodiscard]] bool refused(bool condition, Code code) const {
    if (condition) REQUIRE(failed_with(code));
    return condition;
  }
  template <class Result>
  const Result& expect() const {
    if (const auto* failure = std::get_if<wire::Failure>(&result)) fail(Code::system, "refused: ", failure->message);
    REQUIRE(std::holds_alternative<Result>(result));
    return std::get<Result>(result);
  }
  [[nodiscard]] bool lacks(const std::vector<HoldId>& holds) const {
    return std::any_of(holds.begin(), holds.end(), [&](HoldId hold) {
      const auto found = client.holds.find(hold);
      if (found != client.holds.end()) return found->second.use != Use::in_use && failed_with(Code::invalid_argument);
      return refused(true, Code::invalid_argument);
    });
  }
  [[nodiscard]] PoolId pool_of(const broker::Part& part) const { return model.buffers.at(part.buffer).grant.pool; }
  [[nodiscard]] bool denied(const std::vector<broker::Part>& parts, bool write) const {
    const auto allowed = [&](const broker::Part& part) {
      return write ? model.may_write(client.peer, pool_of(part)) : model.may_read(client.peer, pool_of(part));
    };
    return refused(!std::all_of(parts.begin(), parts.end(), allowed), Code::permission_denied);
  }
  [[nodiscard]] StoredValue stored(const wire::Value& value) const {
    StoredValue resolved{.content = value.content, .owner = client.peer.uid};
    for (const HoldId hold : value.holds) resolved.parts.push_back(client.holds.at(hold).part);
    return resolved;
  }
  void receive(const StoredValue& value, bool writable) const {
    const auto& found = expect<wire::Found>();
    REQUIRE(found.content == value.content && found.grants.size() == value.parts.size());
    for (std::size_t index = 0; index < value.parts.size(); ++index) {
      const broker::Part& part = value.parts[index];
      const wire::Grant& grant = found.grants[index];
      const Buffer& buffer = model.buffers.at(part.buffer);
      REQUIRE(grant.buffer == part.buffer && grant.segment == buffer.grant.segment);
      REQUIRE(grant.offset == buffer.grant.offset && (!buffer.length_known || grant.length == buffer.grant.length));
      REQUIRE(grant.writable == (writable && part.writable && model.may_write(client.peer, grant.pool)));
      REQUIRE(client.holds.emplace(grant.hold, Hold{{grant.buffer, grant.writable}}).second);
      if (grant.frozen) REQUIRE(!grant.writable && model.others(id, grant.hold, Count::sure, true, true) == 0);
    }
  }

  void operator()(const wire::Allocate& allocate) const {
    if (refused(!model.may_write(client.peer, allocate.pool), Code::permission_denied)) return;
    const broker::PoolConfig& pool = model.settings.pools[allocate.pool];
    const std::uint64_t size = least_size(pool.traits, allocate.length);
    if (refused(size > std::min(pool.capacity, pool.quota.value_or(size)), Code::out_of_memory)) return;
    if (failed_with(Code::system)) return REQUIRE(model.now < model.system_refuses_until);
    if (failed_with(Code::out_of_memory)) {
      return REQUIRE(waited >= allocate.timeout && !(last && model.surely_fits(client.peer, allocate)));
    }
    const auto& grant = expect<wire::Grant>();
    Segment& segment = model.segments.at(grant.segment);
    REQUIRE(segment.committed && !segment.tainted && !(pool.traits.foreign && segment.used));
    REQUIRE(grant.zeroed == (pool.traits.zeroed_by_system && !segment.used));
    REQUIRE(grant.pool == allocate.pool && segment.pool == allocate.pool && grant.writable && !grant.frozen);
    REQUIRE(grant.length == allocate.length && fits_for_reuse(grant.size, size));
    REQUIRE(grant.offset % kAlignment == 0 && grant.offset + grant.size <= segment.size);
    segment.used = true;
    REQUIRE(model.buffers.emplace(grant.buffer, Buffer{grant, client.peer.uid}).second);
    REQUIRE(client.holds.emplace(grant.hold, Hold{{grant.buffer, true}}).second);
  }

  void operator()(const wire::Import& import) const {
    if (refused(!model.may_write(client.peer, import.pool), Code::permission_denied)) return;
    const auto watcher =
        std::ranges::find_if(model.clients, [&](const auto& any) { return any.second.secret == import.watcher; });
    if (refused(!import.watcher.empty() && watcher == model.clients.end(), Code::not_found)) return;
    if (failed_with(Code::out_of_memory))
      return REQUIRE(!(last && model.surely_fits(client.peer, {import.pool, import.size})));
    const auto& grant = expect<wire::Grant>();
    Segment& segment = model.segments.at(grant.segment);
    REQUIRE(!segment.used && segment.size == import.size && grant.length == import.size && grant.offset == 0);
    REQUIRE(grant.writable == import.writable && grant.frozen == !import.writable && !grant.zeroed);
    segment.committed = segment.used = segment.tainted = segment.may_be_tainted = true;
    REQUIRE(model.buffers.emplace(grant.buffer, Buffer{grant, client.peer.uid}).second);
    REQUIRE(client.holds.emplace(grant.hold, Hold{{grant.buffer, import.writable}}).second);
    if (watcher != model.clients.end()) watcher->second.imports.insert(grant.segment);
  }

  void operator()(const wire::AwaitReturns& await) const {
    const std::vector<SegmentId>& reported = expect<wire::Returns>().segments;
    REQUIRE(std::ranges::includes(model.returned(client), reported) && (!reported.empty() || waited >= await.timeout));
  }

  void operator()(const wire::Put& put) const {
    if (lacks(put.value.holds)) return;
    StoredValue value = stored(put.value);
    if (denied(value.parts, true) || refused(!model.controls(client.peer, put.name), Code::permission_denied)) return;
    if (refused(put.keep_retention && put.writable, Code::invalid_argument)) return;
    const broker::Name before = model.names.contains(put.name) ? model.names[put.name] : broker::Name();
    if (refused(put.exactly && before.revision != put.replace_up_to, Code::changed)) return;
    if (refused(put.conditional && before.revision > put.replace_up_to, Code::already_exists)) return;
    const auto* contested = std::get_if<wire::WritableElsewhere>(&result);
    for (std::uint32_t index = 0; index < value.parts.size(); ++index) {
      if (refused(put.writable && !value.parts[index].writable, Code::permission_denied)) return;
      const bool listed = contested != nullptr && std::ranges::count(contested->parts, index) != 0;
      const std::size_t writers =
          model.others(id, put.value.holds[index], listed ? Count::all : Count::sure, true, true);
      REQUIRE(listed == (!put.writable && writers > 0));
    }
    if (contested != nullptr) return;
    REQUIRE(expect<wire::Published>().revision == ++model.revision);
    for (const HoldId hold : put.value.holds) client.holds.at(hold).part.writable = put.writable;
    for (broker::Part& part : value.parts) part.writable = put.writable;
    const bool keeps = put.keep_retention && before.revision != 0;
    const Nanos expiry = keeps ? before.expiry : put.ttl == 0 ? kNever : model.now + put.ttl;
    const bool evictable = keeps ? before.evictable : put.evictable;
    model.names[put.name] = {value, model.revision, model.now, expiry, evictable, evictable ? model.now : 0};
    model.resign(id, put.name);
    model.widen_watches();
  }

  void operator()(const wire::Get& get) const {
    const auto name = model.names.find(get.name);
    if (name != model.names.end() && name->second.revision > get.newer_than) {
      const StoredValue& value = name->second.value;
      if (denied(value.parts, get.writable)) return;
      if (refused(get.writable && !value.parts[0].writable, Code::permission_denied)) return;
      receive(value, get.writable);
      if (name->second.evictable) name->second.used = model.now;
      REQUIRE(expect<wire::Found>().revision == name->second.revision);
    } else if (get.elect && !model.makers.contains(get.name)) {
      const bool writer = model.may_write(client.peer, 0) || model.may_write(client.peer, 1);
      if (refused(!writer || !model.controls(client.peer, get.name), Code::permission_denied)) return;
      REQUIRE(expect<wire::Elected>().name == get.name);
      model.makers[get.name] = id;
    } else {
      REQUIRE(waited >= get.timeout && failed_with(get.elect || get.timeout != 0 ? Code::timeout : Code::not_found));
    }
  }

  void operator()(const wire::Remove& remove) const {
    if (refused(!model.controls(client.peer, remove.name), Code::permission_denied)) return;
    if (!refused(model.names.erase(remove.name) == 0, Code::not_found)) expect<wire::Done>();
  }

  // Whether the view is right is checked once the watch waits.
  void operator()(const wire::Watch& request) const {
    const auto& reply = expect<wire::NameChanges>();
    if (request.position == 0) {
      REQUIRE(reply.position != 0 && reply.changes.empty());
      client.watches[request.watch] = {request.prefix, reply.position, model.visible(client.peer, request.prefix)};
      model.widen_watches();
      return;
    }
    const auto found = client.watches.find(request.watch);
    REQUIRE((reply.position == 0) == (found == client.watches.end()));
    if (found == client.watches.end()) return;
    Watch& watch = found->second;
    REQUIRE(!reply.more && (!reply.changes.empty() || waited >= request.timeout));
    watch.position = reply.position;
    for (const auto& [name, revision] : reply.changes) {
      REQUIRE(watch.allowed.contains(name));
      watch.view[name] = revision;
      if (revision == 0) watch.view.erase(name);
    }
  }

  // A batch is its single requests, and anything but its own result is about the first.
  void as_single(const auto& call, const wire::Result& answer) const {
    Turn{model, id, client, answer, waited, last}(call);
  }
  static wire::Failure missing() { return {static_cast<std::uint32_t>(Code::not_found)}; }

  void operator()(const wire::PutMany& batch) const {
    const auto* served = std::get_if<wire::Revisions>(&result);
    if (served == nullptr) return (*this)(batch.puts.at(0));
    REQUIRE(!served->revisions.empty());
    for (std::size_t index = 0; index < served->revisions.size(); ++index)
      as_single(batch.puts.at(index), wire::Published{served->revisions[index]});
  }

  void operator()(const wire::GetMany& batch) const {
    const auto* served = std::get_if<wire::FoundMany>(&result);
    if (served == nullptr) return (*this)(wire::Get{batch.names.at(0)});
    REQUIRE(!served->items.empty());
    const auto before = model.names;
    std::span<const wire::Grant> grants = served->grants;
    for (std::size_t index = 0; index < served->items.size(); ++index) {
      const wire::FoundItem& item = served->items[index];
      REQUIRE(item.parts <= grants.size());
      const wire::Result found =
          wire::Found{{grants.begin(), grants.begin() + item.parts}, item.content, item.revision};
      as_single(wire::Get{batch.names.at(index)}, item.parts != 0 ? found : missing());
      grants = grants.subspan(item.parts);
    }
    REQUIRE(grants.empty());
    if (batch.peek) model.names = before;
  }

  void operator()(const wire::RemoveMany& batch) const {
    const auto* served = std::get_if<wire::Revisions>(&result);
    if (served == nullptr) return (*this)(wire::Remove{batch.names.at(0)});
    REQUIRE(!served->revisions.empty());
    for (std::size_t index = 0; index < served->revisions.size(); ++index)
      as_single(wire::Remove{batch.names.at(index)},
                served->revisions[index] != 0 ? wire::Result(wire::Done{}) : missing());
  }

  void operator()(const wire::Share& share) const {
    if (refused(model.tickets.contains(share.ticket), Code::invalid_argument) || lacks(share.value.holds)) return;
    expect<wire::Done>();
    ClientId sponsor = 0;
    for (const auto& [number, other] : model.clients) sponsor = other.secret == share.sponsor ? number : sponsor;
    const Nanos expiry = sponsor != 0 ? kNever : model.now + share.ttl;
    model.tickets[share.ticket] = {stored(share.value), expiry, share.claims, sponsor, share.ttl};
  }

  void operator()(const wire::Claim& claim) const {
    if (refused(!model.tickets.contains(claim.ticket), Code::not_found)) return;
    broker::Ticket& ticket = model.tickets[claim.ticket];
    if (denied(ticket.value.parts, false)) return;
    receive(ticket.value, true);
    if (ticket.sponsor != 0 && !model.clients.contains(ticket.sponsor)) model.last_claims[ticket.sponsor] = model.now;
    if (--ticket.claims == 0) model.tickets.erase(claim.ticket);
  }

  void operator()(const wire::SetGradient& set) const {
    if (lacks({set.hold})) return;
    const broker::Part target = client.holds.at(set.hold).part;
    if (denied({target}, true) || lacks(set.value.holds)) return;
    const StoredValue gradient = stored(set.value);
    std::set<BufferId> reached;
    for (const broker::Part& part : gradient.parts) model.add_with_gradients(part.buffer, reached);
    if (refused(reached.contains(target.buffer), Code::invalid_argument)) return;
    expect<wire::Done>();
    model.gradients.erase({target.buffer, set.base});
    if (!gradient.parts.empty()) model.gradients[{target.buffer, set.base}] = gradient;
  }

  void operator()(const wire::GetGradient& get) const {
    if (lacks({get.hold})) return;
    const auto gradient = model.gradients.find({client.holds.at(get.hold).part.buffer, get.base});
    if (gradient == model.gradients.end()) {
      expect<wire::Done>();
    } else if (!denied(gradient->second.parts, false)) {
      receive(gradient->second, true);
    }
  }

  void operator()(const wire::CountHolders& count) const {
    if (lacks({count.hold})) return;
    const std::uint64_t others = expect<wire::Holders>().others;
    REQUIRE(others >= model.others(id, count.hold, Count::sure, false, false));
    REQUIRE(others <= model.others(id, count.hold, Count::possible, false, false));
  }

  void operator()(const wire::Reclaim& reclaim) const {
    if (lacks({reclaim.hold}) || denied({client.holds.at(reclaim.hold).part}, true)) return;
    if (failed_with(Code::timeout)) {
      return REQUIRE(waited >= reclaim.timeout && model.others(id, reclaim.hold, Count::possible, true, false) > 0);
    }
    expect<wire::Done>();
    REQUIRE(model.others(id, reclaim.hold, Count::sure, true, false) == 0);
    client.holds.at(reclaim.hold).part.writable = true;
  }

  void operator()(const wire::Trim& /*trim*/) const {
    expect<wire::Trimmed>();
    if (!last) return;
    std::set<SegmentId> needed;
    for (const BufferId buffer : model.held(Count::possible)) needed.insert(model.buffers.at(buffer).grant.segment);
    for (const auto& [number, segment] : model.segments) {
      if (segment.committed && model.may_write(client.peer, segment.pool)) REQUIRE(needed.contains(number));
    }
  }

  void operator()(const wire::ListPools& /*list*/) const {
    const std::set<BufferId> sure = model.held(Count::sure);
    const std::set<BufferId> possible = model.held(Count::possible);
    std::size_t listed = 0;
    for (PoolId pool = 0; pool < model.settings.pools.size(); ++pool) {
      if (!model.may_read(client.peer, pool)) continue;
      const wire::PoolRecord& record = expect<wire::Pools>().pools.at(listed++);
      REQUIRE(std::max({record.used_bytes, record.pooled_bytes, record.padding_bytes}) <= record.reserved_bytes);
      REQUIRE(record.used_bytes + record.pooled_bytes + record.padding_bytes == record.reserved_bytes);
      std::uint64_t count = 0;
      std::uint64_t used = 0;
      bool exact = last && sure == possible;
      for (const BufferId held : sure) {
        const Buffer& buffer = model.buffers.at(held);
        if (buffer.grant.pool != pool) continue;
        ++count;
        used += buffer.grant.length;
        exact = exact && buffer.length_known;
      }
      if (exact) REQUIRE(record.buffers == count && record.used_bytes == used);
    }
    REQUIRE(expect<wire::Pools>().pools.size() == listed);
  }

  void operator()(const wire::ListHolds& list) const {
    std::set<BufferId> listed;
    for (const wire::HoldRecord& record : expect<wire::HoldList>().holds) {
      REQUIRE(record.bytes == model.buffers.at(record.buffer).grant.size && record.former_revision <= model.revision);
      listed.insert(record.buffer);
    }
    std::set<BufferId> possible;
    for (const auto& [number, other] : model.clients) {
      for (const auto& [hold_id, hold] : other.holds) {
        if (other.peer.pid != list.pid ||
            (other.peer.uid != client.peer.uid && !model.may_write(client.peer, pool_of(hold.part))))
          continue;
        if (hold.use == Use::in_use) REQUIRE(listed.contains(hold.part.buffer));
        if (hold.use == Use::in_use || hold.use == Use::garbage) possible.insert(hold.part.buffer);
      }
    }
    REQUIRE(std::ranges::includes(possible, listed));
  }

  void operator()(const auto& /*call*/) const { fail(Code::system, "a call without a reply was answered"); }
};

bool Model::may_write(const broker::Peer& peer, PoolId pool) const {
  return includes(settings.pools[pool].writers, peer);
}

bool Model::may_read(const broker::Peer& peer, PoolId pool) const {
  return may_write(peer, pool) || includes(settings.pools[pool].readers, peer);
}

bool Model::controls(const broker::Peer& peer, const std::string& name) const {
  for (PoolId pool = 0; pool < settings.pools.size(); ++pool) {
    if (name.starts_with(settings.pools[pool].prefixes.at(0))) return may_write(peer, pool);
  }
  return peer.uid == 0 || !names.contains(name) || names.at(name).value.owner == peer.uid;
}

std::map<std::string, std::uint64_t> Model::visible(const broker::Peer& peer, const std::string& prefix) const {
  const auto is_readable = [&](const broker::Part& part) { return may_read(peer, buffers.at(part.buffer).grant.pool); };
  std::map<std::string, std::uint64_t> revisions;
  for (const auto& [key, name] : names) {
    if (key.starts_with(prefix) && std::ranges::all_of(name.value.parts, is_readable)) revisions[key] = name.revision;
  }
  return revisions;
}

void Model::widen_watches() {
  for (auto& [id, client] : clients) {
    for (auto& [number, watch] : client.watches) {
      for (const auto& entry : visible(client.peer, watch.prefix)) watch.allowed.insert(entry.first);
    }
  }
}

void Model::add_with_gradients(BufferId buffer, std::set<BufferId>& found) const {
  if (!found.insert(buffer).second) return;
  for (const auto& [key, gradient] : gradients) {
    if (key.first != buffer) continue;
    for (const broker::Part& part : gradient.parts) add_with_gradients(part.buffer, found);
  }
}

std::set<BufferId> Model::held(Count count) const {
  std::set<BufferId> found;
  const auto add_values = [&](const auto& entries) {
    for (const auto& entry : entries) {
      for (const broker::Part& part : entry.second.value.parts) add_with_gradients(part.buffer, found);
    }
  };
  add_values(names);
  add_values(tickets);
  for (const auto& [id, client] : clients) {
    for (const auto& [number, hold] : client.holds) {
      if (counts(client, hold, count)) add_with_gradients(hold.part.buffer, found);
    }
  }
  return found;
}

std::size_t Model::others(ClientId client, HoldId hold, Count count, bool own, bool writers_only) const {
  const BufferId buffer = clients.at(client).holds.at(hold).part.buffer;
  const auto matches = [&](const broker::Part& part) {
    return part.buffer == buffer && (part.writable || !writers_only);
  };
  std::size_t total = 0;
  for (const auto& [name, entry] : names) total += std::ranges::any_of(entry.value.parts, matches);
  for (const auto& [ticket, entry] : tickets) total += std::ranges::any_of(entry.value.parts, matches);
  for (const auto& [key, value] : gradients) {
    total += std::ranges::any_of(value.parts, matches) && held(count).contains(key.first);
  }
  for (const auto& [id, other] : clients) {
    bool holds = false;
    for (const auto& [number, each] : other.holds) {
      holds = holds || (matches(each.part) && counts(other, each, count) && (id != client || (own && number != hold)));
    }
    total += holds;
  }
  return total;
}

// Whether there would be room if all that is only cached, released or pooled were taken back.
bool Model::surely_fits(const broker::Peer& peer, const wire::Allocate& allocate) const {
  if (now < system_refuses_until) return false;
  const broker::PoolConfig& pool = settings.pools[allocate.pool];
  const std::uint64_t size = least_size(pool.traits, allocate.length);
  std::uint64_t charged = size;
  // They may overlap: one of them may have been freed, and its place reused, during this event.
  std::map<SegmentId, std::multimap<std::uint64_t, std::uint64_t>> taken;
  for (const BufferId id : held(Count::possible)) {
    const auto& [grant, user, length_known] = buffers.at(id);
    if (grant.pool != allocate.pool) continue;
    taken[grant.segment].emplace(grant.offset, grant.size);
    if (user == peer.uid) charged += grant.size;
  }
  if (charged > pool.quota.value_or(charged)) return false;

  std::uint64_t pinned = round_up(size, pool.traits.granule);
  bool gap = false;
  for (const auto& [id, segment] : segments) {
    if (segment.pool == allocate.pool && !segment.committed) return false;
    if (!taken.contains(id)) continue;
    pinned += segment.size;
    if (segment.may_be_tainted || allocate.length > kMiB) continue;
    taken[id].emplace(segment.size, 0);
    std::uint64_t end = 0;
    for (const auto& [offset, bytes] : taken[id]) {
      gap = gap || offset >= end + size;
      end = std::max(end, offset + bytes);
    }
  }
  return gap || pinned <= pool.capacity;
}

std::vector<SegmentId> Model::returned(const Client& client) const {
  std::vector<SegmentId> gone(client.imports.begin(), client.imports.end());
  std::erase_if(gone, [&](SegmentId segment) { return segments.contains(segment); });
  return gone;
}

void Model::expire() {
  std::erase_if(names, [&](const auto& entry) { return entry.second.expiry <= now; });
  for (auto& [name, ticket] : tickets) {
    if (ticket.expiry > now || !last_claims.contains(ticket.sponsor)) continue;
    ticket.expiry = last_claims[ticket.sponsor] + ticket.ttl;
  }
  std::erase_if(tickets, [&](const auto& entry) { return entry.second.expiry <= now; });
}

void Model::resign(ClientId client, const std::string& name) {
  if (makers.contains(name) && makers[name] == client) makers.erase(name);
}

void Model::cancel(ClientId client, RequestId request) {
  Client& caller = clients.at(client);
  caller.unanswered.erase(request);
  const auto answered = caller.unacknowledged.extract(request);
  if (answered.empty()) return;
  const wire::Result& result = *answered.mapped().result;
  for (const wire::Grant& grant : grants_in(result)) caller.holds.erase(grant.hold);
  if (const auto* elected = std::get_if<wire::Elected>(&result)) resign(client, elected->name);
}

void Model::remove_client(ClientId client) {
  for (const auto& [id, hold] : clients.at(client).holds) {
    const wire::Grant& grant = buffers.at(hold.part.buffer).grant;
    if (!hold.part.writable || settings.pools[grant.pool].traits.reusable_after_writer_death) continue;
    segments.at(grant.segment).tainted |= hold.use == Use::in_use;
    segments.at(grant.segment).may_be_tainted |= hold.use == Use::in_use || hold.use == Use::garbage;
  }
  for (auto& [name, ticket] : tickets) {
    if (ticket.sponsor == client) ticket.expiry = now + ticket.ttl;
  }
  clients.erase(client);
  std::erase_if(makers, [&](const auto& entry) { return entry.second == client; });
}

void Model::observe(const broker::Output& output, const broker::State& actual) {
  for (const broker::Record& record : output.records) {
    if (const auto* added = std::get_if<broker::SegmentAdded>(&record)) {
      REQUIRE(added->size != 0 && added->size % settings.pools[added->pool].traits.granule == 0);
      REQUIRE(segments.emplace(added->segment, Segment{added->pool, added->size}).second);
    } else if (const auto* retired = std::get_if<broker::SegmentRetired>(&record)) {
      REQUIRE(segments.erase(retired->segment) == 1);
    }
  }
  for (const broker::Answer& answer : output.answers) check_answer(answer, &answer == &output.answers.back());
  check_evictions(actual);
  check_holders(actual);
  check_places(actual);
  check_waiters();
}

void Model::check_answer(const broker::Answer& answer, bool last) {
  Client& client = clients.at(answer.client);
  REQUIRE(client.unanswered.contains(answer.request));
  Request request = client.unanswered.extract(answer.request).mapped();
  if (request.result) {
    REQUIRE(*request.result == answer.result);
  } else {
    std::visit(Turn{*this, answer.client, client, answer.result, now - request.since, last}, request.call);
  }
  const auto is = [&]<class... Calls>(const Calls&...) { return (std::holds_alternative<Calls>(request.call) || ...); };
  if (std::holds_alternative<wire::Failure>(answer.result) ||
      is(wire::CountHolders{}, wire::Reclaim{}, wire::Trim{}, wire::ListPools{}, wire::AwaitReturns{}, wire::Watch{},
         wire::ListHolds{})) {
    return;
  }
  request.result = answer.result;
  client.unacknowledged[answer.request] = std::move(request);
}

void Model::check_evictions(const broker::State& actual) {
  std::erase_if(names, [&](const auto& entry) {
    if (actual.names.contains(entry.first)) return false;
    REQUIRE(entry.second.evictable);
    for (const auto& [id, client] : clients) {
      for (const auto& [number, hold] : client.holds) {
        const auto& parts = entry.second.value.parts;
        REQUIRE(hold.use != Use::in_use || std::ranges::count(parts, hold.part.buffer, &broker::Part::buffer) == 0);
      }
    }
    return true;
  });
}

void Model::check_holders(const broker::State& actual) {
  REQUIRE(actual.clients.size() == clients.size());
  for (auto& [id, client] : clients) {
    const broker::Client& real = actual.clients.at(id);
    for (auto entry = client.holds.begin(); entry != client.holds.end();) {
      const broker::Hold* hold = real.find_hold(entry->first);
      REQUIRE(hold != nullptr ? hold->part == entry->second.part : entry->second.use != Use::in_use);
      entry = hold != nullptr ? std::next(entry) : client.holds.erase(entry);
    }
    REQUIRE(real.slots.taken() == client.holds.size() && real.imports == client.imports);
  }
  const std::set<BufferId> live = held(Count::all);
  std::erase_if(buffers, [&](const auto& entry) { return !live.contains(entry.first); });
  std::erase_if(gradients, [&](const auto& entry) { return !live.contains(entry.first.first); });
  REQUIRE(actual.buffers.size() == live.size());
  REQUIRE(std::map(actual.names.begin(), actual.names.end()) == names && actual.makers == makers);
  REQUIRE(std::ranges::equal(actual.sorted_names, names, {}, {}, [](const auto& entry) { return entry.first; }));
  REQUIRE(actual.tickets == tickets && actual.gradients == gradients);
}

void Model::check_places(const broker::State& actual) const {
  std::map<broker::Place, std::uint64_t> places;
  std::set<std::pair<PoolId, std::uint32_t>> cells;
  std::map<std::pair<PoolId, broker::Uid>, std::uint64_t> charged;
  for (const auto& [id, buffer] : buffers) {
    const wire::Grant& grant = buffer.grant;
    REQUIRE(actual.buffers.contains(id) && segments.contains(grant.segment));
    REQUIRE(places.emplace(broker::Place{grant.segment, grant.offset}, grant.size).second);
    REQUIRE(cells.emplace(grant.pool, grant.cell).second);
    REQUIRE((charged[{grant.pool, buffer.user}] += grant.size) <= settings.pools[grant.pool].quota.value_or(kMaxBytes));
  }
  broker::Place end;
  for (const auto& [place, size] : places) {
    REQUIRE(std::exchange(end, {place.segment, place.offset + size}) <= place);
  }
  for (PoolId pool = 0; pool < settings.pools.size(); ++pool) {
    std::uint64_t reserved = 0;
    for (const auto& [id, segment] : segments) reserved += segment.pool == pool ? segment.size : 0;
    REQUIRE(reserved == actual.pools[pool].reserved && reserved <= settings.pools[pool].capacity);
  }
}

void Model::check_waiters() const {
  for (const auto& [id, client] : clients) {
    for (const auto& [number, request] : client.unanswered) {
      const Nanos waited = now - request.since;
      if (const auto* get = std::get_if<wire::Get>(&request.call)) {
        REQUIRE(waited < get->timeout && (!get->elect || makers.contains(get->name)));
        REQUIRE(!names.contains(get->name) || names.at(get->name).revision <= get->newer_than);
      } else if (const auto* reclaim = std::get_if<wire::Reclaim>(&request.call)) {
        REQUIRE(waited < reclaim->timeout);
        if (client.holds.contains(reclaim->hold)) REQUIRE(others(id, reclaim->hold, Count::possible, true, false) > 0);
      } else if (const auto* watching = std::get_if<wire::Watch>(&request.call)) {
        const Watch& watch = client.watches.at(watching->watch);
        REQUIRE(waited < watching->timeout && watch.view == visible(client.peer, watch.prefix));
      } else if (const auto* await = std::get_if<wire::AwaitReturns>(&request.call)) {
        REQUIRE(waited < await->timeout && returned(client).empty());
      } else {
        const auto* allocate = std::get_if<wire::Allocate>(&request.call);
        REQUIRE(allocate != nullptr && !surely_fits(client.peer, *allocate));
        const auto on_its_way = [](const auto& entry) { return !entry.second.committed; };
        REQUIRE(waited < allocate->timeout || std::ranges::any_of(segments, on_its_way));
      }
    }
  }
}

}  // namespace tensord::test
