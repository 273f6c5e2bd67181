#include "broker/reclaim/descriptor_room.hpp"

namespace tensord::broker {

void DescriptorRoom::make(const Peer& peer, std::uint64_t own, std::uint64_t in_all) {
  const auto lacking = [&] { return excess(limits_.descriptors_in_use() + in_all, context_.settings().descriptors); };
  const auto lacking_own = [&] {
    return excess(limits_.descriptors_of(peer.uid) + own, *limits_.limits_of(peer).descriptors);
  };
  if (lacking_own() != 0) segments_.retire_empty_of(peer.uid);
  const Lack lack{
      .uid = peer.uid, .own_segments = lacking_own(), .segments = excess(lacking(), segments_.count_empty())};
  if ((lack.own_segments != 0 || lack.segments != 0) && !evictor_.evict_at_once(lack)) return;
  if (lacking_own() != 0) segments_.retire_empty_of(peer.uid);
  while (lacking() != 0 && segments_.count_empty() != 0) segments_.retire_one_empty();
}

}  // namespace tensord::broker
