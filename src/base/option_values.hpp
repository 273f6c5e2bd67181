#pragma once

#include <CLI/Error.hpp>

#include "base/fail.hpp"
#include "base/quantities.hpp"

// What the command lines of tensord and tensorctl check alike.
namespace tensord {

// An empty path or pool would mean the default one, which is not what an unset shell variable means.
inline std::string refuse_empty(const std::string& word) { return word.empty() ? "the value is empty" : ""; }

inline std::chrono::nanoseconds parse_time_option(const std::string& option, std::string_view text, bool zero_allowed) {
  try {
    if (const auto time = parse_duration(text); zero_allowed || time.count() > 0) return time;
  } catch (const Error& error) {
    throw CLI::ValidationError(option, error.what());
  }
  throw CLI::ValidationError(option, "it must be above 0");
}

}  // namespace tensord
