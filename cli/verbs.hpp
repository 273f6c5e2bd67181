#pragma once

#include "cli/arguments.hpp"
#include "cli/report.hpp"

namespace tensord::cli {

struct Outcome {
  std::optional<Report> report{};       // None from a verb that prints as it goes.
  std::vector<std::string> failures{};  // Of a verb that goes on after one, as `rm` and `doctor` do. The others throw.
};

// Connects to the daemon and carries out the verb.
Outcome perform(const Arguments& arguments);

}  // namespace tensord::cli
