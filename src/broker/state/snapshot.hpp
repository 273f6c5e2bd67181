#pragma once

#include <functional>

#include "broker/state/state.hpp"

namespace tensord::broker {

using Emit = std::function<void(const Record&)>;

// The fewest records that rebuild the state from nothing. The model test insists that they leave nothing out.
void snapshot(const State& state, const Emit& emit);

}  // namespace tensord::broker
