#pragma once

#include <atomic>
#include <utility>

#include "base/time.hpp"

namespace tensord {

class Scheduler;

// What the waits deep inside one call of the library must know about that call. A thread has one. A task that shares
// its thread with others, such as a greenlet, takes its own along when it sleeps.
struct CallContext {
  // See TimeLimit. There is none while `grace` is 0.
  struct Limit {
    Nanos timeout = 0;
    Nanos grace = 0;
    Nanos deadline = 0;  // 0 until a wait has needed it.
  };

  Limit limit;
  // Once this is true, the call's object has been closed, and the call stops waiting for the daemon.
  const std::atomic<bool>* closed = nullptr;
  // Null unless the call must let the thread's other tasks run while it waits.
  Scheduler* scheduler = nullptr;
  bool interruptible = true;
};

struct ThreadContexts {
  CallContext own;
  CallContext* of_fiber = nullptr;
};
inline constinit thread_local ThreadContexts thread_contexts;

inline CallContext& call_context() {
  ThreadContexts& contexts = thread_contexts;
  return contexts.of_fiber != nullptr ? *contexts.of_fiber : contexts.own;
}

// Puts the call aside for a scope in which other calls may run: those of a callback, or of other tasks.
class OtherCalls {
 public:
  OtherCalls() : context_(call_context()), outer_(std::exchange(context_, {})) {}
  OtherCalls(const OtherCalls&) = delete;
  OtherCalls& operator=(const OtherCalls&) = delete;
  ~OtherCalls() { context_ = outer_; }

 private:
  CallContext& context_;
  const CallContext outer_;
};

}  // namespace tensord
