#include "daemon/memory/heap.hpp"

#include <malloc.h>
#include <sys/mman.h>
#include <unistd.h>

#include <fstream>
#include <span>
#include <system_error>
#include <utility>

#include "base/parallel.hpp"
#include "base/sizes.hpp"

namespace tensord::daemon {
namespace {

constexpr int kHeapStep = 16 * kMiB;
constexpr int kUsualHeapStep = 128 * kKiB;

// All that it has grown by since the first call.
std::span<std::byte> heap_range() {
  auto* const end = static_cast<std::byte*>(::sbrk(0));
  static std::byte* const start = end - reinterpret_cast<std::uintptr_t>(end) % page_size();
  return {start, std::max(start, end)};
}

// A virtual machine's host can take 10 ms to supply a huge page. It goes a page at a time, because the heap cannot grow
// during the call. A kernel before 5.14 refuses it, and so does any once the heap has shrunk.
void populate(std::span<std::byte> range) {
  constexpr int kPopulateWrite = 23;
  constexpr std::size_t kAtOnce = 2 * kMiB;
  std::byte* const start = range.data() - reinterpret_cast<std::uintptr_t>(range.data()) % kAtOnce;
  for (std::size_t at = 0; at < range.size(); at += kAtOnce) ::madvise(start + at, kAtOnce, kPopulateWrite);
}

// The private memory that is resident, beyond twice what is needed.
std::uint64_t excess_over(std::uint64_t needed) {
  std::uint64_t mapped = 0;
  std::uint64_t resident = 0;
  std::uint64_t shared = 0;
  std::ifstream("/proc/self/statm") >> mapped >> resident >> shared;
  const std::uint64_t bytes = (resident - shared) * page_size();
  return bytes - std::min(bytes, 2 * needed);
}

}  // namespace

void merge_freed_blocks_at_once() { ::mallopt(M_MXFAST, 0); }

void enlarge_heap_pages() {
  const std::span<std::byte> heap = heap_range();
  static std::byte* advised_end = nullptr;
  std::byte* const end = heap.data() + heap.size();
  if (heap.size() < kHeapStep || std::exchange(advised_end, end) == end) return;
  // The advice must come before the pages are touched, so the heap has to be extended well ahead of its use.
  ::mallopt(M_TOP_PAD, kHeapStep);
  ::madvise(heap.data(), heap.size(), MADV_HUGEPAGE);
  try {
    start_background_thread([end] { populate({end - kHeapStep, end}); });
  } catch (const std::system_error&) {  // NOLINT(bugprone-empty-catch): the pages then come when they are touched.
  }
}

bool HeapTrimmer::is_due(std::uint64_t needed) const {
  return needed < needed_ / 2 || excess_over(needed) > excess_ + 4 * kMiB;
}

void HeapTrimmer::trim(std::uint64_t needed) {
  if (const std::span<std::byte> heap = heap_range(); heap.size() >= kHeapStep) {
    ::mallopt(M_TOP_PAD, kUsualHeapStep);
    // Or the kernel would fill the holes again, to make huge pages.
    ::madvise(heap.data(), heap.size(), MADV_NOHUGEPAGE);
  }
  ::malloc_trim(0);
  needed_ = needed;
  excess_ = excess_over(needed);
}

}  // namespace tensord::daemon
