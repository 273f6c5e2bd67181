#include "channel/indirect_bundle.hpp"

#include "session/session.hpp"
#include "values/value_codec.hpp"

namespace tensord::detail {

IndirectBundle::IndirectBundle(Session& session, Outgoing& bundle, wire::Content content) {
  const wire::Value value = bundle.with_holds(std::move(content));
  carrier_ = bundle.allocate_beside(1);
  PoolStorage& carrier = pool_storage_in(*carrier_);
  carrier.mark_left_process();
  session.ask<wire::Done>(wire::SetGradient{carrier.hold(), 0, value});
}

bool IndirectBundle::fetch(Session& session, shared::LaneId lane, const Envelope& envelope, Value& bundle) {
  try {
    Response lent = session.call(wire::Borrow{lane, {envelope.part(0).buffer}});
    const std::vector<wire::Grant>& grants = lent.as<wire::Grants>().grants;
    if (grants.size() != 1 || grants.front().hold == 0) return false;
    const std::vector<StorageRef> carrier = session.adopt(grants, lent);
    pool_storage_in(*carrier.front()).mark_left_process();
    Response response = session.call(wire::GetGradient{grants.front().hold});
    if (std::holds_alternative<wire::Done>(response.reply.result)) return false;
    bundle = receive_value(session, response);
    return true;
  } catch (const Error& error) {
    if (error.code() != Code::invalid_argument) throw;
    return false;
  }
}

}  // namespace tensord::detail
