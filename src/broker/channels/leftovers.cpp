#include "broker/channels/leftovers.hpp"

#include <algorithm>

namespace tensord::broker {

bool Leftovers::add(LinkId link) {
  const Link& entry = state_.channels.links.at(link);
  if (!entry.terms.latest || !entry.sender.left || entry.receiver.left || queued_in(link).empty()) return false;
  std::vector<LinkId>& links = links_[entry.receiver.end];
  links.push_back(link);
  for (std::size_t spare = count_spare(links); spare > 0 && links.size() > kSenders; --spare) drop(links, 0);
  return true;
}

bool Leftovers::make_room_in(PoolId pool) {
  bool any = false;
  for (auto& [receiver, links] : links_) {
    const std::size_t spare = count_spare(links);
    std::size_t oldest = 0;
    while (oldest < spare && !lies_in(links[oldest], pool)) ++oldest;
    if (oldest == spare) continue;
    drop(links, oldest);
    any = true;
  }
  return any;
}

std::map<std::uint32_t, std::uint64_t> Leftovers::queued_in(LinkId link) const {
  std::map<std::uint32_t, std::uint64_t> queued;
  if (!memory_.has(link)) return queued;
  for (const auto& [takeover, position] : state_.channels.takeovers_in(shared::lane_id(link, Side::sender))) {
    if (lane(link).loans[takeover.loan].word().queued_at(position)) queued[takeover.loan] = position;
  }
  return queued;
}

bool Leftovers::lies_in(LinkId link, PoolId pool) const {
  return std::ranges::any_of(state_.channels.takeovers_in(shared::lane_id(link, Side::sender)),
                             [&](const auto& entry) { return state_.buffers.at(entry.first.buffer).pool == pool; });
}

// Forgets the links that the receiver has emptied, and returns how many of the rest hold none of the newest `depth`.
std::size_t Leftovers::count_spare(std::vector<LinkId>& links) const {
  std::erase_if(links, [this](LinkId link) { return queued_in(link).empty(); });
  std::size_t spare = links.size();
  for (std::size_t newer = 0; spare > 0 && newer < lane(links.back()).depth;) newer += queued_in(links[--spare]).size();
  return spare;
}

// The newest link carries the count, because the receiver may never see this one, or not again.
void Leftovers::drop(std::vector<LinkId>& links, std::size_t index) {
  const LinkId link = links[index];
  std::uint64_t dropped = memory_.at(link).receiver_has_it() != 0 ? 0 : lane(link).header->dropped.exchange(0);
  for (const auto& [loan, position] : queued_in(link)) dropped += lane(link).loans[loan].drop(position) ? 1 : 0;
  lane(links.back()).header->dropped += dropped;
  loans_.check_later(shared::lane_id(link, Side::sender));
  links.erase(links.begin() + static_cast<std::ptrdiff_t>(index));
}

}  // namespace tensord::broker
