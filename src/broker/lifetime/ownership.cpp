#include "broker/lifetime/ownership.hpp"

#include "base/fail.hpp"

namespace tensord::broker {

Outcome Ownership::serve(Call& call, const wire::Freeze& request) {
  if (wire::WritableElsewhere contested = freeze(call, request.holds); !contested.parts.empty()) return contested;
  for (const HoldId hold : request.holds) context_.ledger(call.client).set_flags(hold, shared::kWatched);
  return wire::Done{};
}

wire::WritableElsewhere Ownership::freeze(const Call& call, const std::vector<HoldId>& holds) {
  const auto others_write = [&](const Part& part) {
    return context_.buffer(part.buffer).writers > (part.writable ? 1U : 0U);
  };
  // Once for each buffer, however often it is listed.
  std::set<BufferId> collected;
  wire::WritableElsewhere contested;
  for (std::uint32_t index = 0; index < holds.size(); ++index) {
    const Part& part = holds_.hold_of(call, holds[index]).part;
    if (others_write(part) && collected.insert(part.buffer).second)
      holds_.collect_releases_on(part.buffer, call.client);
    if (others_write(part)) contested.parts.push_back(index);
  }
  if (!contested.parts.empty()) return contested;
  for (const HoldId hold : holds) {
    holds_.mark_shared(call.client, hold);
    if (holds_.hold_of(call, hold).part.writable) context_.commit(HoldChanged{call.client, hold, false});
  }
  return contested;
}

Outcome Ownership::serve(Call& call, const wire::CountHolders& count) {
  const BufferId id = holds_.hold_of(call, count.hold).part.buffer;
  holds_.collect_releases_on(id, call.client);
  loans_.take_over_all_of(id);
  const Buffer& buffer = context_.buffer(id);
  // The client counts the messages that it has received itself, by its handles.
  wire::Holders holders{.others = buffer.daemon_refs - tracer_.takeovers_received_by(call.client, id)};
  ClientId previous = 0;
  for (const auto& [client, hold] : buffer.holds) {
    if (client != call.client && client != previous) ++holders.others;
    if (client == call.client && hold != count.hold) holders.own.push_back(hold);
    previous = client;
  }
  // Only this client can share it again, so it need not ask until it has.
  const shared::Ledger ledger = context_.ledger(call.client);
  if (holders == wire::Holders{} && !ledger.read(count.hold).has(shared::kLent)) {
    ledger.clear_flags(count.hold, shared::kElsewhere);
  }
  return holders;
}

Outcome Ownership::serve(Call& call, const wire::Reclaim& reclaim) {
  const Hold& hold = holds_.hold_of(call, reclaim.hold);
  const Buffer& buffer = context_.buffer(hold.part.buffer);
  access_.require(call, Right::write, buffer.pool);
  loans_.take_over_all_of(hold.part.buffer);
  std::ignore = holds_.hold_of(call, reclaim.hold);  // That has ended it if the client had released it meanwhile.
  if (buffer.daemon_refs == 0 && buffer.holds.size() == 1) {
    if (!hold.part.writable) context_.commit(HoldChanged{call.client, reclaim.hold, true});
    if (context_.state().former_names.contains(hold.part.buffer)) context_.commit(FormerNameSet{hold.part.buffer});
    context_.ledger(call.client).clear_flags(reclaim.hold, shared::kElsewhere | shared::kLent);
    return wire::Done{};
  }
  if (!context_.expired(call, reclaim.timeout)) {
    return Wait{{Topic::Kind::sole_holder, hold.part.buffer}, later_by(call.since, reclaim.timeout)};
  }
  fail(Code::timeout, "the buffer is still held by ",
       buffer.daemon_refs > 0 ? "a name, a ticket, a message or a tensor whose gradient it is"
                              : "a client that got or claimed it, or a forked child");
}

}  // namespace tensord::broker
