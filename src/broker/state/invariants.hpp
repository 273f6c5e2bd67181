#pragma once

#include "broker/state/state.hpp"

namespace tensord::broker {

// What is true of every state that the broker makes. Debug and sanitizer builds assert these at each record, so none
// takes time in proportion to the number of buffers or names. State::apply() asserts that no count goes below zero.

// Whether the record ends only a client, hold, buffer, segment, end, link or takeover that nothing depends on any more.
// `state` is the one before the record.
bool leaves_nothing_behind(const State& state, const Record& record);

// Whether every charge has come back to each user whose last client, stored value or buffer has gone.
bool users_are_settled(const State& state);
// The same for each pool without buffers or without segments.
bool pools_are_settled(const State& state);
// Whether the indexes over each empty table are empty too.
bool indexes_are_settled(const State& state);

}  // namespace tensord::broker
