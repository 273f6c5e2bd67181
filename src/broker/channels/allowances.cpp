#include "broker/channels/allowances.hpp"

#include <algorithm>

namespace tensord::broker {

std::vector<std::uint64_t> Allowances::grant_in(LaneId lane) {
  const auto has_quota = [](const PoolConfig& pool) { return pool.quota.has_value(); };
  if (std::ranges::none_of(context_.settings().pools, has_quota)) return {};
  const Uid uid = borrower_of(lane);
  std::vector<std::uint64_t> charges;
  charges.reserve(context_.pool_count());
  for (const PoolUsage& usage : context_.state().pools) charges.push_back(balance_of(usage.charged, uid));
  charges_told_[lane] = charges;

  // The lender counts all that is on loan in the lane, so what of that is already charged to the borrower is added
  // back.
  std::set<BufferId> counted;
  for (const auto& entry : context_.channels().takeovers_in(lane)) {
    const Buffer& buffer = context_.buffer(entry.first.buffer);
    if (buffer.charged_to == uid && counted.insert(entry.first.buffer).second) charges[buffer.pool] -= buffer.size;
  }
  std::vector<std::uint64_t> allowances;
  for (PoolId pool = 0; pool < charges.size(); ++pool) {
    const std::optional<std::uint64_t> quota = context_.config(pool).quota;
    allowances.push_back(quota ? *quota - std::min(*quota, charges[pool]) : UINT64_MAX);
  }
  return allowances;
}

void Allowances::review() {
  const ChannelState& channels = context_.channels();
  std::erase_if(charges_told_, [&](const auto& entry) {
    const auto& [lane, told] = entry;
    if (!channels.links.contains(shared::link_of(lane)) || channels.is_closed(lane)) return true;
    const Uid uid = borrower_of(lane);
    for (PoolId pool = 0; pool < told.size(); ++pool) {
      if (!context_.config(pool).quota || balance_of(context_.usage(pool).charged, uid) == told[pool]) continue;
      context_.tell(channels.lender(lane).end);
      return true;
    }
    return false;
  });
}

Uid Allowances::borrower_of(LaneId lane) const {
  return context_.peer_of(context_.channels().borrower(lane).client).uid;
}

}  // namespace tensord::broker
