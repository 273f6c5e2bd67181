#pragma once

#include <functional>

#include "broker/state/state.hpp"

namespace tensord::broker {

// Builds a state from a journal's records, as State::apply() does. It sorts the names only once, at the end: putting a
// million of them into their indexes one by one would take longer than all the rest.
class Replay {
 public:
  // `as_it_grows`, if set, is called every MiB or so.
  Replay(std::size_t pool_count, std::function<void()> as_it_grows)
      : state_(pool_count), as_it_grows_(std::move(as_it_grows)) {}

  // Throws as State::apply() does.
  void apply(const Record& record);
  State finish() &&;

 private:
  void count_growth();

  State state_;
  std::function<void()> as_it_grows_;
  std::uint64_t growths_ = 0;
};

}  // namespace tensord::broker
