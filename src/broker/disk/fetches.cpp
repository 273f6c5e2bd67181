#include "broker/disk/fetches.hpp"

#include "base/fail.hpp"
#include "base/text.hpp"

namespace tensord::broker {

Wait Fetches::await(Call& call, const std::string& name, const Copy& copy, Nanos timeout) {
  const Topic topic{Topic::Kind::fetch, copy.revision};
  const bool lacks_room =
      call.system_refusal && call.system_refusal->code == static_cast<std::uint32_t>(Code::out_of_memory);
  if (lacks_room && !context_.expired(call, timeout)) {
    call.system_refusal.reset();
    return {topic, std::min(later_by(call.since, timeout), context_.now() + kRoomRetryInterval)};
  }
  if (const std::optional<Wait> wait = disks_.await_open(call, copy.pool)) return *wait;
  start(name, copy);
  return {topic};
}

void Fetches::start(const std::string& name, const Copy& copy) {
  if (!disks_.works(copy.pool) || !names_.emplace(copy.revision, name).second) return;
  context_.waits().park({.id = copy.revision, .since = context_.now(), .arrival = ++last_arrival_, .uid = copy.owner},
                        {{Topic::Kind::turn}, 0});
}

const Copy* Fetches::copy_for(std::uint64_t revision) const {
  const std::string& name = names_.at(revision);
  const Copy* copy = context_.state().disks.copy_of(name);
  return copy != nullptr && copy->revision == revision && !context_.state().names.contains(name) ? copy : nullptr;
}

void Fetches::finish(std::uint64_t revision, const std::optional<wire::Failure>& failure, bool damaged) {
  const Topic topic{Topic::Kind::fetch, revision};
  const Copy* copy = copy_for(revision);
  const std::string name = std::move(names_.extract(revision).mapped());
  if (copy != nullptr && !failure) {
    StoredValue value{.content = copy->content, .owner = copy->owner};
    for (const BufferId buffer : context_.state().disks.fetches.at(revision)) value.parts.push_back({buffer});
    ++context_.counters().pools[copy->pool].disk_reads;
    const Nanos now = context_.now();
    context_.commit(NameSet{
        name, {std::move(value), revision, copy->since, copy->expiry, !copy->persistent, now, copy->persistent}});
    context_.commit(CopyUsed{name, now});
  } else if (copy != nullptr && damaged && !copy->persistent) {
    copies_.drop({name});
  } else if (copy != nullptr) {
    context_.waits().wake_refused(
        topic, {failure->code, cat("cannot bring ", quote(name), " back from ", disks_.label(copy->pool), ": ",
                                   failure->message, damaged ? "; remove the name, or put it again" : "")});
  }
  context_.waits().wake(topic);
  abandon(revision);
}

void Fetches::abandon(std::uint64_t revision) {
  const auto found = context_.state().disks.fetches.find(revision);
  if (found == context_.state().disks.fetches.end()) return;
  StoredValue held;
  for (const BufferId buffer : found->second) held.parts.push_back({buffer});
  context_.commit(FetchEnded{revision});
  holds_.daemon_refs_dropped(held);
}

}  // namespace tensord::broker
