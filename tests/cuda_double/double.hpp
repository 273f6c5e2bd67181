#pragma once

// A stand-in for the NVIDIA driver, built as a libcuda.so.1 that only tests load. It is stricter than the driver:
//
// - It refuses what cuda.h forbids, and aborts on what cuda.h leaves undefined, such as a stale handle, or unmapping
//   memory that queued work needs.
// - The CPU cannot read its addresses, and new memory is not zero.
// - Memory counts against its maker until no process has a handle, descriptor or mapping of it.
// - Streams run late: when they are waited for, or an event is asked about for the second time. A host function runs
//   only when it is waited for, so it holds up all that is queued behind it.
//
// It has two GPUs of 1 GiB, and honours CUDA_VISIBLE_DEVICES. These variables are read in cuInit:
//
//   CUDA_DOUBLE_GRANULARITY=BYTES     2 MiB by default
//   CUDA_DOUBLE_MEMORY=BYTES          how much one process can create on each GPU
//   CUDA_DOUBLE_LACKS=N,N             the attributes that are 0
//   CUDA_DOUBLE_FAIL=NAME:NTH:CODE    the NTH call of the function gives this code
//   CUDA_DOUBLE_HOLD=NAME:FILE        calls of the function wait while the file exists, having made FILE.reached
//   CUDA_DOUBLE_PEERS=1               the two GPUs can access each other's memory
//   CUDA_DOUBLE_OLD=1                 it cannot record an event for a whole context, as before driver 555
//   CUDA_DOUBLE_LOG=FILE              gets the name of each call

#pragma GCC visibility push(default)
#include <cuda.h>
#pragma GCC visibility pop

#include <array>
#include <atomic>
#include <condition_variable>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <string>
#include <utility>
#include <vector>

namespace cuda_double {

inline constexpr int kGpus = 2;

// Something on a stream.
struct Work {
  std::vector<std::shared_ptr<Work>> after;
  std::function<void()> run;  // Empty for an event's mark.
  bool on_host = false;
  bool running = false;
  bool done = false;
};

}  // namespace cuda_double

struct CUctx_st {
  int gpu = 0;
  bool retained = false;
  CUresult sticky = CUDA_SUCCESS;
  CUstream_st* legacy = nullptr;
};

struct CUstream_st {
  CUctx_st* context = nullptr;
  bool blocking = true;  // Ordered with the legacy stream.
  std::shared_ptr<cuda_double::Work> last;
  CUstreamCaptureStatus capture = CU_STREAM_CAPTURE_STATUS_NONE;
};

namespace cuda_double {

// A memfd. Its first page says whose it is.
struct Allocation {
  Allocation() = default;
  Allocation(const Allocation&) = delete;
  Allocation& operator=(const Allocation&) = delete;
  ~Allocation();

  int gpu = 0;
  std::size_t size = 0;
  std::byte* bytes = nullptr;
  int fd = -1;
  bool for_rdma = false;
  bool exportable = false;
};

// A mapping of an allocation, or pinned host memory. Queued work shares it.
struct Range {
  std::size_t size = 0;
  std::shared_ptr<Allocation> allocation;
  std::array<CUmemAccess_flags, kGpus> access{};
  bool read_only = false;
};
using Ranges = std::map<std::uintptr_t, std::shared_ptr<Range>>;

// Memory that this process has made. All its descriptors and mappings, in any process, share a lock on its file.
struct Created {
  int gpu = 0;
  std::size_t size = 0;
  int own_view = -1;  // Of that file, to try the lock with.
};

struct State {
  std::mutex mutex;
  std::condition_variable host_function_ended;
  std::atomic<pid_t> initialised_in = 0;
  std::vector<int> visible;
  std::size_t granularity = 2 << 20;
  std::size_t capacity = 1 << 30;
  std::set<int> lacking;
  bool peers = false;
  bool old = false;
  int log = -1;
  std::map<std::string, std::uint64_t> calls;
  std::map<std::pair<std::string, std::uint64_t>, CUresult> failures;

  std::array<CUctx_st, kGpus> contexts;
  std::vector<Created> created;
  std::map<CUmemGenericAllocationHandle, std::shared_ptr<Allocation>> handles;
  CUmemGenericAllocationHandle last_handle = 0;
  std::map<std::uintptr_t, std::size_t> reservations;
  Ranges mappings;
  Ranges pinned;
  std::set<CUstream_st*> streams;
  // The last work of streams that were destroyed, which still runs.
  std::vector<std::pair<CUctx_st*, std::shared_ptr<Work>>> orphans;
  std::set<CUevent_st*> events;
};

State& state();
[[noreturn]] void die(const char* why);

// A call's refusal.
inline void require(bool condition, CUresult otherwise = CUDA_ERROR_INVALID_VALUE) {
  if (!condition) throw otherwise;  // NOLINT(misc-throw-by-value-catch-by-reference)
}

// Counts the call, and runs its body under the lock unless it must fail.
CUresult call(const char* name, const std::function<void()>& body);

int gpu_at(int ordinal);
// The calling thread's, which must be in working order.
CUctx_st& context();
// For the calls that break a capture in any thread, unless this thread has relaxed its mode.
void unsafe_during_capture();
// The range that holds all of these bytes, or null.
std::pair<std::uintptr_t, std::shared_ptr<Range>> range_of(const Ranges& ranges, std::uintptr_t first,
                                                           std::size_t size);
bool overlaps(const Ranges& ranges, std::uintptr_t first, std::size_t size);

void queue(CUstream stream, std::function<void()> run);
void synchronize(CUstream stream);

extern thread_local CUstreamCaptureMode capture_mode;
extern thread_local bool in_host_function;

}  // namespace cuda_double
