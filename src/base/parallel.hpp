#pragma once

#include <cstddef>
#include <functional>

namespace tensord {

// How many cores this process may run on.
unsigned usable_cores();

// Calls task(0) to task(count - 1) on up to `threads` threads, the caller's among them. The first exception stops the
// tasks that have not begun, and is thrown here.
void parallel_for(std::size_t count, unsigned threads, const std::function<void(std::size_t)>& task);

// Starts a detached thread that leaves signals to the program's own. Throws std::system_error.
void start_background_thread(std::function<void()> body);

}  // namespace tensord
