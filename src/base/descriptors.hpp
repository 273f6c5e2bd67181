#pragma once

#include "base/fd.hpp"

namespace tensord {

// Both are closed on exec, and the eventfd never blocks.
Fd new_epoll();
Fd new_eventfd();

// Opens /dev/null for each standard stream that is closed. Otherwise what is opened next would take its place, and get
// the program's output written into it.
void open_standard_streams(int flags);

// glibc 2.28 has no closefrom(). Call it before there are threads.
void close_all_but_standard_streams();

}  // namespace tensord
