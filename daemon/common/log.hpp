#pragma once

#include <string>

#include "base/fail.hpp"

// spdlog, to standard error. Quote users' text before it gets here.
namespace tensord::daemon::log {

enum class Level { debug, info, warning, error };

// `level` is a Level's name.
void start(const std::string& level);
void set_level(const std::string& level);
bool enabled(Level level);
void write(Level level, const std::string& message);

template <class... Parts>
void at(Level level, const Parts&... parts) {
  if (enabled(level)) write(level, cat(parts...));
}

void debug(const auto&... parts) { at(Level::debug, parts...); }
void info(const auto&... parts) { at(Level::info, parts...); }
void warning(const auto&... parts) { at(Level::warning, parts...); }

}  // namespace tensord::daemon::log
