#include "broker/reclaim/descriptor_room.hpp"

namespace tensord::broker {

void DescriptorRoom::make(const Peer& peer, std::uint64_t own, std::uint64_t in_all) {
  const auto lacking = [&] { return excess(limits_.descriptors_in_use() + in_all, context_.settings().descriptors); };
  std::uint64_t empty = 0;
  for (const PoolUsage& usage : context_.state().pools) empty += usage.empty_segments.size();
  const Lack lack{.uid = peer.uid,
                  .own_segments = excess(limits_.descriptors_of(peer.uid) + own, *limits_.limits_of(peer).descriptors),
                  .segments = excess(lacking(), empty)};
  if ((lack.own_segments != 0 || lack.segments != 0) && !evictor_.evict(lack)) return;
  for (const PoolUsage& usage : context_.state().pools) {
    while (lacking() != 0 && !usage.empty_segments.empty()) segments_.retire(usage.empty_segments.begin()->second);
  }
}

}  // namespace tensord::broker
