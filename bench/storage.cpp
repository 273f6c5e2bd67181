// What a client does without the daemon.

#include <linux/seccomp.h>
#include <sys/prctl.h>
#include <sys/syscall.h>

#include <cstring>
#include <mutex>
#include <shared_mutex>

#include "base/sizes.hpp"
#include "harness.hpp"
#include "support/daemon.hpp"

namespace {
thread_local std::size_t heap_allocations = 0;
}

[[gnu::noinline]] void* operator new(std::size_t size) {
  ++heap_allocations;
  if (void* memory = std::malloc(size)) return memory;
  throw std::bad_alloc();
}
[[gnu::noinline]] void operator delete(void* memory) noexcept { std::free(memory); }
[[gnu::noinline]] void operator delete(void* memory, std::size_t /*size*/) noexcept { std::free(memory); }

namespace tensord::bench {
namespace {

using benchmark::DoNotOptimize;

constexpr std::int64_t kCopyBytes = 64 * kMiB;

// Times `work`, which gets a client and a filled tensor of that size. Three passes come first, to warm the caches.
template <class Work>
Body with_tensor(std::int64_t bytes, Work work) {
  return [=](State& state) {
    const test::Daemon daemon;
    const Client client = daemon.connect();
    const Tensor tensor = client.empty({bytes}, DType::uint8);
    std::memset(tensor.mutable_raw_data(), 1, bytes);
    for (int pass = 0; pass < 3; ++pass) work(client, tensor);
    for ([[maybe_unused]] auto pass : state) work(client, tensor);
  };
}

// 1 if the work, once warm, makes any system call, and otherwise 0. In strict mode the kernel kills a process for it.
double makes_system_calls(const std::function<void(const Client&, const Tensor&)>& work) {
  const test::Daemon daemon;
  test::Process child([&](const test::Line&) {
    const Client client = daemon.connect();
    const Tensor tensor = client.empty({16}, DType::uint8);
    // A client keeps several large sizes only once it has seen them recur.
    for (int pass = 0; pass < 2; ++pass) work(client, tensor);
    if (::prctl(PR_SET_SECCOMP, SECCOMP_MODE_STRICT) != 0) fail_errno("cannot forbid system calls");
    for (int pass = 0; pass < 1000; ++pass) work(client, tensor);
    ::syscall(SYS_exit, 0);
  });
  return child.wait() == 0 ? 0 : 1;
}

void add_allocation() {
  const std::string floor = "allocate/`malloc` + `free` of 4 KiB";
  measure(floor, [](State& state) {
    for ([[maybe_unused]] auto pass : state) {
      void* memory = std::malloc(4 * kKiB);
      DoNotOptimize(memory);
      std::free(memory);
    }
  });
  static constexpr std::array<std::int64_t, 3> kSizes{4 * kKiB, 6 * kMiB, 256 * kMiB};
  for (const std::int64_t bytes : kSizes) {
    const std::string name = cat("allocate/", format_bytes(bytes));
    measure(name, with_tensor(1, [=](const Client& client, const Tensor&) {
              DoNotOptimize(client.empty({bytes}, DType::uint8));
            }));
    target(cat("allocate + release, warm, ", format_bytes(bytes)), name, Goal::times_at_most, 3, floor);
  }
  count("allocate/system calls", [] {
    return makes_system_calls([](const Client& client, const Tensor&) {
      for (const std::int64_t bytes : kSizes) DoNotOptimize(client.empty({bytes}, DType::uint8));
    });
  });
  target("system calls in those", "allocate/system calls", Goal::count_at_most, 0);
}

template <class Lock>
void lock_shared_mutex(State& state) {
  std::shared_mutex mutex;
  for ([[maybe_unused]] auto pass : state) DoNotOptimize(Lock(mutex));
}

void add_guards() {
  measure("guard/shared `std::shared_mutex`", lock_shared_mutex<std::shared_lock<std::shared_mutex>>);
  measure("guard/exclusive `std::shared_mutex`", lock_shared_mutex<std::unique_lock<std::shared_mutex>>);
  measure("guard/read",
          with_tensor(4 * kKiB, [](const Client&, const Tensor& tensor) { DoNotOptimize(tensor.read()); }));
  measure("guard/write",
          with_tensor(4 * kKiB, [](const Client&, const Tensor& tensor) { DoNotOptimize(tensor.write()); }));
  count("guard/system calls", [] {
    return makes_system_calls([](const Client&, const Tensor& tensor) {
      tensor.read().close();
      tensor.write().close();
    });
  });
  target("`read()` guard, uncontended", "guard/read", Goal::times_at_most, 2, "guard/shared `std::shared_mutex`");
  target("`write()` guard, uncontended", "guard/write", Goal::times_at_most, 2, "guard/exclusive `std::shared_mutex`");
  target("system calls in those", "guard/system calls", Goal::count_at_most, 0);
}

void add_views() {
  count("view/heap allocations", [] {
    const Tensor tensor = empty({2, 2, 2, 2, 2, 2, 2, 2}, DType::float32);
    const std::size_t before = heap_allocations;
    DoNotOptimize(Tensor(tensor).slice(0, 1, 2).permute({7, 6, 5, 4, 3, 2, 1, 0}).select(0, 1));
    DoNotOptimize(tensor.view({1, 4, 2, 2, 2, 2, 2, -1}).as_strided(tensor.shape(), tensor.strides()));
    return static_cast<double>(heap_allocations - before);
  });
  target("heap allocations in copying a handle and making views, rank 8", "view/heap allocations", Goal::count_at_most,
         0);
}

void add_copies() {
  const std::string floor = "copy/`memcpy`";
  // Between huge pages, like the copies that it is compared with.
  measure(floor, [](State& state) {
    const test::Daemon daemon;
    const Tensor to = daemon.connect().zeros({kCopyBytes}, DType::uint8);
    with_tensor(kCopyBytes, [&](const Client&, const Tensor& from) {
      DoNotOptimize(std::memcpy(to.mutable_raw_data(), from.raw_data(), kCopyBytes));
    })(state);
  });
  measure("copy/clone",
          with_tensor(kCopyBytes, [](const Client&, const Tensor& from) { DoNotOptimize(from.clone()); }));
  measure("copy/put", with_tensor(kCopyBytes, [](const Client& client, const Tensor& from) {
            client.put("copy", wrap(from.raw_data(), from.shape(), from.dtype()));
          }));
  target("warm `clone` of 64 MiB", "copy/clone", Goal::speed_at_least, 0.9, floor);
  target("warm `put` of 64 MiB", "copy/put", Goal::speed_at_least, 0.9, floor);
}

}  // namespace

void add_storage() {
  add_allocation();
  add_guards();
  add_views();
  add_copies();
}

}  // namespace tensord::bench
