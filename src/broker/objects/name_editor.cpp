#include "broker/objects/name_editor.hpp"

#include <algorithm>

#include "base/fail.hpp"
#include "base/text.hpp"
#include "wire/failure.hpp"
#include "wire/limits.hpp"

namespace tensord::broker {
namespace {

constexpr std::size_t kMostChanges = 4096;

// Null for any other outcome.
const wire::Published* published_in(const Outcome& outcome) {
  return std::get_if<wire::Published>(std::get_if<wire::Result>(&outcome));
}

}  // namespace

Outcome NameEditor::serve(Call& call, const wire::Put& request) {
  Draft draft;
  Outcome outcome = put(call, request, draft);
  const wire::Published* published = published_in(outcome);
  return published != nullptr ? finish(call, draft, *published) : outcome;
}

Outcome NameEditor::serve(Call& call, const wire::Remove& request) {
  Draft draft;
  Outcome outcome = remove(call, request.name, draft);
  const wire::Published* removed = published_in(outcome);
  if (removed == nullptr) return outcome;
  if (removed->revision != 0) return finish(call, draft, wire::Done{});
  return wire::failure_of(Code::not_found, cat(wire::no_such_name(request.name).what(), disks_.doubt()));
}

Outcome NameEditor::serve(Call& call, const wire::Persist& request) {
  wire::check_name(request.name);
  if (auto wait = disks_.await_turn(call, request.name)) return *wait;
  const Copy* copy = context_.state().disks.copy_of(request.name);
  if (copy != nullptr && copy->persistent && copy->revision == request.revision) return wire::Done{};
  const auto found = context_.state().names.find(request.name);
  if (found == context_.state().names.end() || found->second.revision != request.revision)
    return wire::failure_of(wire::no_such_name(request.name));

  Name name = found->second;
  access_.require(call, Right::write, name.value);
  access_.require_control_of_name(call, request.name);
  if (name.value.parts.front().writable)
    fail(Code::invalid_argument, "the name ", quote(request.name), " is writable, and so cannot persist; put it again");
  require_that_it_can_persist(name.value);
  const PoolId disk = copies_.pool_of(name.value);
  Draft draft;
  if (auto wait = join(call, request.name, disk, draft)) return *wait;
  make_room_on_disk(request.name, name.value, draft);
  name.evictable = false;
  name.persistent = true;
  name.used = context_.now();
  add({request.name, std::move(name), true}, request.name, disk, call.client, draft);
  return finish(call, draft, wire::Done{});
}

Outcome NameEditor::put(Call& call, const wire::Put& put, Draft& draft) {
  const State& state = context_.state();
  wire::check_name(put.name);
  StoredValue value = values_.resolve(call, put.value);
  access_.require(call, Right::write, value);
  access_.require_control_of_name(call, put.name);
  if (put.persist && (put.writable || put.evictable))
    fail(Code::invalid_argument, "a name that persists cannot be ", put.writable ? "writable" : "evictable",
         "; choose one");
  if (put.keep_retention && put.writable)
    fail(Code::invalid_argument, "a put that keeps a name's retention cannot be writable");
  if (auto wait = disks_.await_turn(call, put.name)) return *wait;

  const Copy* copy = state.disks.copy_of(put.name);
  const auto existing = state.names.find(put.name);
  const bool in_memory = existing != state.names.end();
  const std::uint64_t replaced = in_memory ? existing->second.revision : copy != nullptr ? copy->revision : 0;
  if (put.exactly) require_revision(put, replaced);
  const auto [expiry, evictable, persist] = retention_for(put);
  if (persist) require_that_it_can_persist(value);
  const bool is_own =
      in_memory ? existing->second.value.owner == value.owner : copy != nullptr && copy->owner == value.owner;
  // The draft's names are not counted yet.
  if (!is_own && draft.puts != 0 && state.usage_of(call.uid).names + draft.puts >= context_.settings().limits.names)
    return context_.next_turn();
  const LimitEvictor::Victims victims =
      limit_evictor_.choose(call, {.stored_bytes = stored_size(value, put.name.size()), .name = !is_own}, put.name);
  if (put.conditional && replaced > put.replace_up_to)
    fail(Code::already_exists, "the name ", quote(put.name), " exists; remove it, or allow it to be replaced");

  std::optional<PoolId> disk = copy != nullptr ? std::optional(copy->pool) : std::nullopt;
  if (persist && disk.value_or(copies_.pool_of(value)) != copies_.pool_of(value))
    fail(Code::already_exists, "the name ", quote(put.name), " is on ", disks_.label(*disk), "; remove it there first");
  if (persist) disk = copies_.pool_of(value);
  if (auto wait = join(call, put.name, disk, draft)) return *wait;
  if (persist) make_room_on_disk(put.name, value, draft);

  if (put.writable) {
    if (!std::all_of(value.parts.begin(), value.parts.end(), [](const Part& part) { return part.writable; })) {
      fail(Code::permission_denied, "a read-only tensor cannot be put as writable; put a clone of it");
    }
    values_.mark_shared(call, put.value);
  } else if (wire::WritableElsewhere contested = ownership_.freeze(call, put.value.holds); !contested.parts.empty()) {
    return contested;
  }
  for (std::size_t index = 0; index < value.parts.size(); ++index) {
    const bool was_writable = std::exchange(value.parts[index].writable, put.writable);
    if (was_writable && !put.writable && (disk || !draft.names.empty()))
      draft.change.frozen.push_back(put.value.holds[index]);
  }
  limit_evictor_.evict(victims);

  const Nanos now = context_.now();
  const std::uint64_t revision = state.last_revision + 1 + draft.puts;
  Name name{std::move(value), revision, now, expiry, evictable, evictable || persist ? now : 0, persist};
  add({put.name, std::move(name), persist}, put.name, disk, call.client, draft);
  return wire::Published{revision};
}

Outcome NameEditor::remove(Call& call, const std::string& name, Draft& draft) {
  wire::check_name(name);
  access_.require_control_of_name(call, name);
  if (auto wait = disks_.await_turn(call, name)) return *wait;
  const State& state = context_.state();
  const Copy* copy = state.disks.copy_of(name);
  const auto found = state.names.find(name);
  const std::uint64_t revision = found != state.names.end() ? found->second.revision
                                 : copy != nullptr          ? copy->revision
                                                            : 0;
  const std::optional<PoolId> disk = copy != nullptr ? std::optional(copy->pool) : std::nullopt;
  if (auto wait = join(call, name, disk, draft)) return *wait;
  if (revision != 0) add({name}, name, disk, call.client, draft);
  return wire::Published{revision};
}

// Nothing if an edit of the name, which needs this disk if any, can be made or drafted now.
std::optional<Wait> NameEditor::join(Call& call, const std::string& name, std::optional<PoolId> disk, Draft& draft) {
  if (!draft.names.empty()) {
    const bool fits = !draft.names.contains(name) && disk.value_or(draft.change.pool) == draft.change.pool;
    return fits ? std::nullopt : std::optional(context_.next_turn());
  }
  if (!disk) return std::nullopt;
  if (!draft.may_begin) return context_.next_turn();
  if (auto wait = disks_.await_open(call, *disk)) return wait;
  if (context_.state().disks.requests.size() < kMostChanges) return std::nullopt;
  return Wait{{Topic::Kind::turn}, context_.now() + kRoomRetryInterval};
}

NameEditor::Retention NameEditor::retention_for(const wire::Put& put) const {
  if (put.keep_retention) {
    const State& state = context_.state();
    if (const auto name = state.names.find(put.name); name != state.names.end())
      return {name->second.expiry, name->second.evictable, name->second.persistent};
    if (const Copy* copy = state.disks.copy_of(put.name)) return {copy->expiry, !copy->persistent, copy->persistent};
  }
  return {put.ttl == 0 ? kNever : later_by(context_.now(), put.ttl), put.evictable, put.persist};
}

void NameEditor::require_revision(const wire::Put& put, std::uint64_t present) const {
  // The put would erase a value that its caller takes to be missing.
  if (const std::string doubt = present == 0 ? disks_.doubt() : ""; !doubt.empty())
    fail(Code::system, "cannot tell the revision of ", quote(put.name), doubt);
  if (present != put.replace_up_to) throw wire::not_at_revision(put.name, put.replace_up_to);
}

void NameEditor::require_that_it_can_persist(const StoredValue& value) const {
  if (const char* obstacle = copies_.obstacle_to(value))
    fail(Code::unsupported, "the value cannot persist, because ", obstacle);
}

void NameEditor::make_room_on_disk(const std::string& name, const StoredValue& value, Draft& draft) {
  const Copy* replaced = context_.state().disks.copy_of(name);
  const Copies::Need need{copies_.pool_of(value), value.owner,
                          draft.need.bytes + disk_size(lengths_of(context_.state(), value)),
                          draft.need.erased + (replaced != nullptr ? disk_size(replaced->lengths) : 0)};
  if (!copies_.make_room(need, name)) copies_.refuse(need);
  draft.need = need;
}

// `name` is the request's own string, which outlasts the draft.
void NameEditor::add(ChangeItem item, std::string_view name, std::optional<PoolId> disk, ClientId client,
                     Draft& draft) {
  if (!disk && draft.names.empty()) {
    draft.may_begin = false;
    return apply(client, 0, std::move(item));
  }
  const Copy* copy = context_.state().disks.copy_of(item.name);
  if (copy != nullptr && !(item.entry && item.entry->revision == copy->revision)) item.erases = copy->revision;
  draft.change.pool = disk.value_or(draft.change.pool);
  draft.names.insert(name);
  draft.puts += item.entry.has_value();
  draft.change.items.push_back(std::move(item));
}

Outcome NameEditor::finish(const Call& call, Draft& draft, wire::Result answer) {
  if (draft.names.empty()) return answer;
  draft.change.client = call.client;
  draft.change.request = call.id;
  draft.change.answer = std::move(answer);
  copies_.begin(std::move(draft.change));
  return Deferred{};
}

void NameEditor::apply(const Change& change) {
  for (const ChangeItem& item : change.items) apply(change.client, change.pool, item);
}

void NameEditor::apply(ClientId client, PoolId disk, ChangeItem item) {
  const State& state = context_.state();
  if (const Copy* copy = state.disks.copy_of(item.name)) {
    // A catalogue that was read meanwhile may have brought another.
    if (copy->revision == item.erases || (item.entry && copy->revision == item.entry->revision)) {
      context_.commit(CopyRemoved{item.name});
    } else {
      copies_.drop({item.name});
    }
  }
  const auto existing = state.names.find(item.name);
  if (!item.entry) {
    if (existing != state.names.end()) remove_from_memory(context_, holds_, item.name);
    return;
  }

  // An entry stays where it is when it is replaced.
  const std::string* key = existing != state.names.end() ? &existing->first : nullptr;
  const std::uint64_t replaced_revision = key != nullptr ? existing->second.revision : 0;
  const StoredValue replaced{key != nullptr ? existing->second.value.parts : std::vector<Part>()};
  if (item.entry->may_leave_memory()) {
    for (const Part& part : item.entry->value.parts)
      context_.waits().wake({Topic::Kind::room, context_.buffer(part.buffer).pool});
  }
  if (item.writes) copies_.add(disk, item.name, *item.entry);
  disks_.note_put(item.name, item.entry->value.owner);
  if (!state.makers.empty() && state.clients.contains(client)) resign(client, item.name);
  if (context_.waits().size() != 0) context_.waits().wake(topic_of_name(item.name));
  context_.commit(NameSet{std::move(item.name), std::move(*item.entry)});
  if (key != nullptr) holds_.name_dropped(*key, replaced_revision, replaced);
}

// Its client takes a failure to mean that it may go on writing.
void NameEditor::undo(const Change& change) {
  const auto client = context_.state().clients.find(change.client);
  if (client == context_.state().clients.end()) return;
  for (const HoldId id : change.frozen) {
    const Hold* hold = client->second.find_hold(id);
    if (hold == nullptr || hold->part.writable || context_.ledger(change.client).read(id).has(shared::kLent)) continue;
    // Unless it has had the buffer published in another way meanwhile.
    if (context_.buffer(hold->part.buffer).daemon_refs == 0) context_.commit(HoldChanged{change.client, id, true});
  }
}

void NameEditor::resign(ClientId client, const std::string& name) {
  if (!context_.client(client).making.contains(name)) return;
  context_.commit(MakerRemoved{name});
  context_.waits().wake(topic_of_name(name));
}

}  // namespace tensord::broker
