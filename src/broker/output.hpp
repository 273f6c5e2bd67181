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
};

}  // namespace tensord::broker
