#include "base/interrupt.hpp"

#include <pthread.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <optional>

namespace tensord {
namespace {

constinit thread_local std::optional<bool> on_main_thread;

// Whichever thread forks is the child's main thread.
[[maybe_unused]] const int main_thread_follows_forks =
    ::pthread_atfork(nullptr, nullptr, [] { on_main_thread = true; });

}  // namespace

bool is_interruptible() {
  if (interrupt_check.load(std::memory_order_relaxed) == nullptr || !call_context().interruptible) return false;
  if (!on_main_thread) on_main_thread = ::syscall(SYS_gettid) == ::getpid();
  return *on_main_thread;
}

}  // namespace tensord
