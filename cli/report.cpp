#include "cli/report.hpp"

#include <pwd.h>

#include <array>

#include "base/fail.hpp"

namespace tensord::cli {

std::string user_name(std::uint32_t uid) {
  // A lookup may go to a directory server, and a listing asks about the same few users many times.
  static std::map<std::uint32_t, std::string> known;
  const auto [entry, is_new] = known.try_emplace(uid, cat(uid));
  if (const passwd* user = is_new ? ::getpwuid(uid) : nullptr) entry->second = user->pw_name;
  return entry->second;
}

std::string to_string(Finding::Verdict verdict) {
  return std::array{"ok", "absent", "warning", "failed"}.at(static_cast<std::size_t>(verdict));
}

}  // namespace tensord::cli
