#pragma once

#include "memory/cuda/context.hpp"

namespace tensord::memory::cuda {

// Marks the end of the work on all streams of a context, for memory whose streams are not known.
//
// Drivers since 555 record that as an event. With an older one, a thread waits for the context, once for all the fences
// that were made meanwhile. Either breaks a graph that is being captured, which the driver does not reveal for a stream
// that is not named. Any thread may call it, and it must last as long as the process.
class ContextFences {
 public:
  explicit ContextFences(CUcontext context);
  ~ContextFences();

  [[nodiscard]] std::unique_ptr<Fence> fence() noexcept;
  // What is queued on the stream from now on waits for all that the context has now. The context must be current.
  void order_before(Stream later);

 private:
  class Waiter;
  class ContextFence;

  CUcontext context_;
  std::unique_ptr<Waiter> waiter_;
};

}  // namespace tensord::memory::cuda
