#pragma once

#include <map>
#include <set>
#include <unordered_map>

#include "broker/state/records.hpp"

namespace tensord::broker {

// What the server has found of the previous daemon, besides its journal.
struct RecoveredResources {
  std::unordered_map<ClientId, shared::Ledger> ledgers;  // One for each client.
  std::map<LinkId, std::byte*> links;                    // Those whose memory had been made.
  // Segments that could not be had again, and segments that may be in use by someone who is no longer a client.
  std::set<SegmentId> lost;
  std::set<SegmentId> in_doubt;
};

}  // namespace tensord::broker
