#pragma once

#include <functional>

namespace tensord::detail {

// Repeats a step that never blocks, on a thread of its own, until it returns true. This is for what a slow daemon keeps
// a release from finishing, since the program may never call again. Returns false if no thread can be started.
bool finish_in_background(std::function<bool()> step) noexcept;

}  // namespace tensord::detail
