#include "broker/objects/names.hpp"

#include <algorithm>

#include "base/fail.hpp"
#include "base/text.hpp"
#include "wire/failure.hpp"
#include "wire/limits.hpp"

namespace tensord::broker {
namespace {

Topic topic_of(const std::string& name) { return {.kind = Topic::Kind::name, .name = name}; }

}  // namespace

Outcome Names::serve(Call& call, const wire::Put& put) {
  const State& state = context_.state();
  wire::check_name(put.name);
  StoredValue value = values_.resolve(call, put.value);
  access_.require(call, Right::write, value);
  access_.require_control_of_name(call, put.name);
  const auto existing = state.names.find(put.name);
  const bool replaces = existing != state.names.end();
  const Addition addition{.stored_bytes = stored_size(value, put.name.size()),
                          .name = !replaces || existing->second.value.owner != value.owner};
  const LimitEvictor::Victims victims = limit_evictor_.choose(call, addition, put.name);
  if (replaces && put.conditional && existing->second.revision > put.replace_up_to) {
    fail(Code::already_exists, "the name ", quote(put.name), " exists; remove it, or allow it to be replaced");
  }

  if (put.writable) {
    if (!std::all_of(value.parts.begin(), value.parts.end(), [](const Part& part) { return part.writable; })) {
      fail(Code::permission_denied, "a read-only tensor cannot be put as writable; put a clone of it");
    }
    values_.mark_shared(call, put.value);
  } else if (wire::WritableElsewhere contested = ownership_.freeze(call, put.value.holds); !contested.parts.empty()) {
    return contested;
  }
  for (Part& part : value.parts) part.writable = put.writable;
  limit_evictor_.evict(victims);

  const StoredValue replaced{replaces ? existing->second.value.parts : std::vector<Part>()};
  const std::uint64_t revision = state.last_revision + 1;
  if (put.evictable) {
    for (const Part& part : distinct_parts(value)) {
      context_.waits().wake({Topic::Kind::room, context_.buffer(part.buffer).pool});
    }
  }
  const Nanos now = context_.now();
  const Nanos expiry = put.ttl == 0 ? kNever : later_by(now, put.ttl);
  context_.commit(NameSet{put.name, {std::move(value), revision, now, expiry, put.evictable, put.evictable ? now : 0}});
  holds_.daemon_refs_dropped(replaced);
  resign(call.client, put.name);
  context_.waits().wake(topic_of(put.name));
  return wire::Published{revision};
}

Outcome Names::serve(Call& call, const wire::Get& get) {
  const State& state = context_.state();
  wire::check_name(get.name);
  const auto existing = state.names.find(get.name);
  const bool exists = existing != state.names.end();
  if (exists && existing->second.revision > get.newer_than) {
    const Name& name = existing->second;
    if (get.writable) require_writable(call, get.name, name);
    wire::Found found = grant(call, name, get.writable);
    note_use(get.name, name);
    return found;
  }
  if (get.elect && !state.makers.contains(get.name)) return elect(call, get.name);
  if (!context_.expired(call, get.timeout)) return Wait{topic_of(get.name), later_by(call.since, get.timeout)};

  if (get.elect) fail(Code::timeout, "another caller is still making ", quote(get.name), "; wait longer");
  wire::Failure failure = wire::failure_of(wire::no_such_name(get.name));
  if (exists) failure.message = cat("the name ", quote(get.name), " has no revision above ", get.newer_than);
  if (get.timeout != 0) failure = wire::failure_of(Code::timeout, cat("timed out: ", failure.message));
  return failure;
}

void Names::require_writable(const Call& call, const std::string& key, const Name& name) const {
  access_.require(call, Right::write, name.value);
  if (!name.value.parts.front().writable)
    fail(Code::permission_denied, "the name ", quote(key), " is frozen; put it as writable, or clone what you get");
}

wire::Found Names::grant(const Call& call, const Name& name, bool writable) {
  wire::Found found = values_.grant(call, name.value, writable);
  found.revision = name.revision;
  return found;
}

void Names::note_use(const std::string& key, const Name& name) {
  if (name.evictable) context_.commit(NameUsed{key, context_.now()});
}

wire::Elected Names::elect(const Call& call, const std::string& name) {
  if (!access_.may_in_any_pool(context_.peer_of(call.client), Right::write)) access_.require(call, Right::write, 0);
  access_.require_control_of_name(call, name);
  if (const std::uint64_t limit = context_.settings().limits.waits;
      context_.state().usage_of(call.uid).making >= limit) {
    refuse_at_limit(call.uid, cat(limit, " names being made at once"), "waits", "finish some");
  }
  context_.commit(MakerElected{name, call.client});
  return {name};
}

Outcome Names::serve(Call& call, const wire::Remove& request) {
  wire::check_name(request.name);
  access_.require_control_of_name(call, request.name);
  if (!context_.state().names.contains(request.name)) return wire::failure_of(wire::no_such_name(request.name));
  remove(request.name);
  return wire::Done{};
}

Outcome Names::serve(Call& call, const wire::ListNames& list) const {
  constexpr std::size_t kPage = 512;
  const State& state = context_.state();
  const Nanos now = context_.now();
  wire::Names page;
  const std::set<std::string>& sorted = state.sorted_names;
  auto entry = list.after < list.prefix ? sorted.lower_bound(list.prefix) : sorted.upper_bound(list.after);
  for (std::size_t seen = 0; entry != sorted.end() && entry->starts_with(list.prefix); ++entry) {
    const std::string& name = *entry;
    const Name& stored = state.names.at(name);
    if (list.exact && name != list.prefix) break;
    if (!access_.may(context_.peer_of(call.client), Right::read, stored.value)) continue;
    const wire::Content& content = stored.value.content;
    page.names.push_back({.name = name,
                          .pool = context_.buffer(stored.value.parts.front().buffer).pool,
                          .revision = stored.revision,
                          .bytes = state.length_of(stored.value),
                          .writable = stored.value.parts.front().writable,
                          .owner = stored.value.owner,
                          .age = now - stored.since,
                          .content = {content.bundle, content.tensors, content.bundle ? "" : content.index},
                          .ttl = stored.expiry == kNever ? 0 : stored.expiry - now,
                          .evictable = stored.evictable});
    if (++seen == kPage) {
      page.next = name;
      break;
    }
  }
  return page;
}

void Names::expire() {
  const auto& expiries = context_.state().name_expiries;
  while (!expiries.empty() && expiries.begin()->first <= context_.now()) {
    remove(std::string(expiries.begin()->second));
    ++context_.counters().names_expired;
  }
}

void Names::resign(ClientId client, const std::string& name) {
  if (!context_.client(client).making.contains(name)) return;
  context_.commit(MakerRemoved{name});
  context_.waits().wake(topic_of(name));
}

}  // namespace tensord::broker
