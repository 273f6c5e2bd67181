#include <algorithm>

#include "base/fail.hpp"
#include "base/text.hpp"
#include "broker/broker.hpp"
#include "wire/failure.hpp"
#include "wire/limits.hpp"

namespace tensord::broker {
namespace {

Topic topic_of(const std::string& name) { return {.kind = Topic::Kind::name, .name = name}; }

}  // namespace

Broker::Outcome Broker::serve(Call& call, const wire::Put& put) {
  wire::check_name(put.name);
  StoredValue value = resolve(call, put.value);
  require(call, Right::write, value);
  require_control_of_name(call, put.name);
  const auto existing = state_.names.find(put.name);
  const bool replaces = existing != state_.names.end();
  charge(call, {.stored_bytes = stored_size(value, put.name.size()),
                .name = !replaces || existing->second.value.owner != value.owner});
  if (replaces && put.conditional && existing->second.revision > put.replace_up_to) {
    fail(Code::already_exists, "the name ", quote(put.name), " exists; remove it, or allow it to be replaced");
  }

  if (put.writable) {
    if (!std::all_of(value.parts.begin(), value.parts.end(), [](const Part& part) { return part.writable; })) {
      fail(Code::permission_denied, "a read-only tensor cannot be put as writable; put a clone of it");
    }
    for (const HoldId hold : put.value.holds) mark_shared(call.client, hold);
  } else if (wire::WritableElsewhere contested = freeze(call, put.value.holds); !contested.parts.empty()) {
    return contested;
  }
  for (Part& part : value.parts) part.writable = put.writable;

  const StoredValue replaced{replaces ? existing->second.value.parts : std::vector<Part>()};
  const std::uint64_t revision = state_.last_revision + 1;
  if (put.evictable) {
    for (const Part& part : distinct_parts(value))
      waits_.wake({Topic::Kind::room, state_.buffers.at(part.buffer).pool});
  }
  const Nanos expiry = put.ttl == 0 ? kNever : later_by(now_, put.ttl);
  commit(NameSet{put.name, {std::move(value), revision, now_, expiry, put.evictable, put.evictable ? now_ : 0}});
  unanchored(replaced);
  resign(call.client, put.name);
  waits_.wake(topic_of(put.name));
  return wire::Published{revision};
}

Broker::Outcome Broker::serve(Call& call, const wire::Get& get) {
  wire::check_name(get.name);
  const auto existing = state_.names.find(get.name);
  if (existing != state_.names.end() && existing->second.revision > get.newer_than) {
    const StoredValue& value = existing->second.value;
    if (get.writable) require(call, Right::write, value);
    if (get.writable && !value.parts.front().writable) {
      fail(Code::permission_denied, "the name ", quote(get.name),
           " is frozen; put it as writable, or clone what you get");
    }
    wire::Found found = grant(call, value, get.writable);
    found.revision = existing->second.revision;
    if (existing->second.evictable) commit(NameUsed{get.name, now_});
    return found;
  }

  const bool being_made = state_.makers.contains(get.name);
  if (get.elect && !being_made) {
    if (!may_in_any_pool(peer_of(call.client), Right::write)) require(call, Right::write, 0);
    require_control_of_name(call, get.name);
    if (state_.usage_of(call.uid).making >= settings_.limits.waits) {
      refuse_at_limit(call.uid, cat(settings_.limits.waits, " names being made at once"), "waits", "finish some");
    }
    commit(MakerElected{get.name, call.client});
    return wire::Elected{get.name};
  }
  if (!expired(call, get.timeout)) return Wait{topic_of(get.name), later_by(call.since, get.timeout)};

  if (get.elect) fail(Code::timeout, "another caller is still making ", quote(get.name), "; wait longer");
  wire::Failure failure = wire::failure_of(wire::no_such_name(get.name));
  if (existing != state_.names.end()) {
    failure.message = cat("the name ", quote(get.name), " has no revision above ", get.newer_than);
  }
  if (get.timeout != 0) failure = wire::failure_of(Code::timeout, cat("timed out: ", failure.message));
  return failure;
}

Broker::Outcome Broker::serve(Call& call, const wire::Remove& remove) {
  wire::check_name(remove.name);
  require_control_of_name(call, remove.name);
  if (!state_.names.contains(remove.name)) return wire::failure_of(wire::no_such_name(remove.name));
  remove_name(remove.name);
  return wire::Done{};
}

void Broker::resign(ClientId client, const std::string& name) {
  if (!state_.clients.at(client).making.contains(name)) return;
  commit(MakerRemoved{name});
  waits_.wake(topic_of(name));
}

}  // namespace tensord::broker
