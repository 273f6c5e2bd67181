#pragma once

#include <tensord/error.hpp>

#include "base/fail.hpp"
#include "base/text.hpp"
#include "wire/messages.hpp"

namespace tensord::wire {

inline Failure failure_of(Code code, std::string message) {
  return {static_cast<std::uint32_t>(code), std::move(message)};
}
inline Failure failure_of(const Error& error) { return failure_of(error.code(), error.what()); }

// Both the daemon and the library find these.
inline Error no_such_name(std::string_view name) { return {Code::not_found, cat("there is no name ", quote(name))}; }
inline Error no_such_pool(std::string_view name) {
  return {Code::not_found, cat("there is no pool ", quote(name), "; tensorctl pools lists them")};
}

inline Error not_at_revision(std::string_view name, std::uint64_t revision) {
  if (revision == 0)
    return {Code::changed, cat("the name ", quote(name), " exists already; get it, and use its revision")};
  return {Code::changed, cat("the name ", quote(name), " does not have revision ", revision, " now; get it again")};
}

}  // namespace tensord::wire
