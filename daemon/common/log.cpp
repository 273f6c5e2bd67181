#include "daemon/common/log.hpp"

#include <spdlog/sinks/stdout_sinks.h>
#include <spdlog/spdlog.h>

#include <utility>

#include "base/time.hpp"

namespace tensord::daemon::log {
namespace {

spdlog::level::level_enum to_spdlog(Level level) {
  return static_cast<spdlog::level::level_enum>(spdlog::level::debug + static_cast<int>(level));
}

}  // namespace

void start(const std::string& level) {
  spdlog::set_default_logger(
      std::make_shared<spdlog::logger>("tensord", std::make_shared<spdlog::sinks::stderr_sink_mt>()));
  spdlog::set_pattern("%Y-%m-%d %H:%M:%S.%e %l: %v");
  set_level(level);
}

void set_level(const std::string& level) { spdlog::set_level(spdlog::level::from_str(level)); }

bool enabled(Level level) { return spdlog::should_log(to_spdlog(level)); }

void write(Level level, const std::string& message) {
  // Clients can cause warnings at will, and must not fill the disk or a pipe with them.
  constexpr int kWarningsPerMinute = 60;
  static Nanos minute = 0;
  static int warnings = 0;
  if (level == Level::warning) {
    const Nanos now = monotonic_now() / (60 * kSecond);
    if (std::exchange(minute, now) != now) warnings = 0;
    if (warnings > kWarningsPerMinute) return;
    if (++warnings > kWarningsPerMinute) return spdlog::warn("further warnings in this minute are left out");
  }
  spdlog::default_logger_raw()->log(to_spdlog(level), spdlog::string_view_t(message));
}

}  // namespace tensord::daemon::log
