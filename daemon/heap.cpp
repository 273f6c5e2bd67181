#include "daemon/heap.hpp"

#include <malloc.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/sizes.hpp"

namespace tensord::daemon {

void enlarge_heap_pages() {
  constexpr std::ptrdiff_t kStep = 16 * kMiB;
  auto* const end = static_cast<std::byte*>(::sbrk(0));
  static std::byte* const start = end - reinterpret_cast<std::uintptr_t>(end) % page_size();
  if (end - start < kStep) return;
  // The advice must come before the pages are touched, so the heap has to be extended well ahead of its use.
  ::mallopt(M_TOP_PAD, kStep);
  ::madvise(start, end - start, MADV_HUGEPAGE);
}

}  // namespace tensord::daemon
