#pragma once

namespace tensord::daemon {

// Call it as the heap grows. Once that is large, what is added to it gets huge pages, since finding one name among a
// million would otherwise miss the TLB at every step.
void enlarge_heap_pages();

}  // namespace tensord::daemon
