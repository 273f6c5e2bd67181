#pragma once

#include <cstdlib>

#include "base/fail.hpp"

// For seeded trials against a model, which stop at the first difference, also outside a test's own process.
#define REQUIRE(...) ((__VA_ARGS__) ? void() : ::tensord::fail(Code::system, __FILE__ ":", __LINE__, ": " #__VA_ARGS__))

namespace tensord::test {

// A seed or a count, to repeat one trial or to search further.
inline std::uint64_t from_environment(const char* name, std::uint64_t otherwise) {
  const char* text = std::getenv(name);
  return text != nullptr ? std::stoull(text) : otherwise;
}

}  // namespace tensord::test
