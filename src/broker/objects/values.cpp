#include "broker/objects/values.hpp"

#include "base/fail.hpp"
#include "wire/limits.hpp"

namespace tensord::broker {

StoredValue Values::resolve(const Call& call, const wire::Value& value) {
  if (value.holds.empty() || value.holds.size() > wire::kMaxParts) {
    fail(Code::invalid_argument, "a value must have 1 to ", wire::kMaxParts, " buffers, not ", value.holds.size());
  }
  if (value.content.index.size() > wire::kMaxInlineIndexBytes ||
      value.content.annotations.size() > wire::kMaxAnnotationBytes) {
    fail(Code::invalid_argument, "a value's index has at most ", format_bytes(wire::kMaxInlineIndexBytes),
         " outside a buffer, and its annotations at most ", format_bytes(wire::kMaxAnnotationBytes));
  }
  StoredValue stored{.content = value.content, .owner = context_.peer_of(call.client).uid};
  stored.parts.reserve(value.holds.size());
  for (const HoldId id : value.holds) {
    const Hold& hold = holds_.hold_of(call, id);
    // Sending has frozen it, so it must not be stored as writable.
    if (context_.ledger(call.client).read(id).has(shared::kLent)) holds_.mark_shared(call.client, id);
    stored.parts.push_back(hold.part);
  }
  return stored;
}

void Values::mark_shared(const Call& call, const wire::Value& value) {
  for (const HoldId hold : value.holds) holds_.mark_shared(call.client, hold);
}

wire::Found Values::grant(const Call& call, const StoredValue& value, bool writable) {
  access_.require(call, Right::read, value);
  limits_.require_within_limits(call, {.holds = value.parts.size()});
  wire::Found found{.content = value.content};
  found.grants.reserve(value.parts.size());
  for (const Part& part : value.parts) {
    const bool write = writable && part.writable && access_.may_write(call.client, context_.buffer(part.buffer).pool);
    found.grants.push_back(holds_.grant(call.client, {part.buffer, write}));
  }
  return found;
}

}  // namespace tensord::broker
