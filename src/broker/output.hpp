#pragma once

#include <vector>

#include "broker/state/records.hpp"

namespace tensord::broker {

struct Answer {
  ClientId client = 0;
  RequestId request = 0;
  wire::Result result;
};

// What events have led to. The records come first: an answer may leave only after they have been acted on.
struct Output {
  std::vector<Record> records;
  std::vector<Answer> answers;
  // The ends whose links have changed. Wake them before a link that they may sleep on is removed.
  std::vector<EndId> wakes;
  // The copies, each by its pool and revision, that are to be read into the buffers of their fetches.
  std::vector<std::pair<PoolId, std::uint64_t>> reads;
  // A call needs these pools' disks. Open one that is closed, and try the drops again that have failed.
  std::vector<PoolId> disks_to_retry;
};

}  // namespace tensord::broker
