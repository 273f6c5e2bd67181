#include "broker/objects/names.hpp"

#include "base/fail.hpp"
#include "base/text.hpp"
#include "wire/failure.hpp"
#include "wire/limits.hpp"

namespace tensord::broker {

Outcome Names::serve(Call& call, const wire::Get& get) {
  const State& state = context_.state();
  wire::check_name(get.name);
  const auto existing = state.names.find(get.name);
  if (existing != state.names.end() && existing->second.revision > get.newer_than) {
    const Name& name = existing->second;
    if (get.writable) access_.require(call, Right::write, name.value);
    if (get.writable && !name.value.parts.front().writable) refuse_writing(get.name);
    wire::Found found = grant(call, name, get.writable);
    note_use(get.name, name);
    return found;
  }
  if (auto wait = disks_.await_catalogues()) return *wait;
  const Copy* copy = state.disks.copy_of(get.name);
  if (copy != nullptr && copy->revision > get.newer_than) {
    access_.require(call, Right::read, copy->pool);
    if (get.writable) refuse_writing(get.name);
    return fetches_.await(call, get.name, *copy, get.timeout);
  }

  call.system_refusal.reset();
  if (get.elect && !state.makers.contains(get.name)) return elect(call, get.name);
  if (!context_.expired(call, get.timeout)) return Wait{topic_of_name(get.name), later_by(call.since, get.timeout)};

  if (get.elect) fail(Code::timeout, "another caller is still making ", quote(get.name), "; wait longer");
  wire::Failure failure = wire::failure_of(wire::no_such_name(get.name));
  failure.message += disks_.doubt();
  if (existing != state.names.end() || copy != nullptr)
    failure.message = cat("the name ", quote(get.name), " has no revision above ", get.newer_than);
  if (get.timeout != 0) failure = wire::failure_of(Code::timeout, cat("timed out: ", failure.message));
  return failure;
}

void Names::refuse_writing(const std::string& name) {
  fail(Code::permission_denied, "the name ", quote(name), " is frozen; put it as writable, or clone what you get");
}

wire::Found Names::grant(const Call& call, const Name& name, bool writable) {
  wire::Found found = values_.grant(call, name.value, writable);
  found.revision = name.revision;
  return found;
}

void Names::note_use(const std::string& key, const Name& name) {
  if (name.may_leave_memory()) context_.commit(NameUsed{key, context_.now()});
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

void Names::expire() {
  const State& state = context_.state();
  const auto& expiries = state.name_expiries;
  while (!expiries.empty() && expiries.begin()->first <= context_.now()) {
    const std::string name = expiries.begin()->second;
    if (state.disks.copy_of(name) == nullptr) ++context_.counters().names_expired;
    remove(name);
  }
  if (state.disks.expiries.empty()) return;
  std::vector<std::string> on_disk;
  for (const auto& [expiry, name] : state.disks.expiries) {
    if (expiry > context_.now()) break;
    on_disk.push_back(name);
  }
  context_.counters().names_expired += on_disk.size();
  copies_.drop(on_disk);
}

}  // namespace tensord::broker
