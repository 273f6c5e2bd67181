#pragma once

#include <nanobind/nanobind.h>
#include <ucontext.h>

#include <exception>
#include <functional>

#include "base/call_context.hpp"
#include "base/mapped_file.hpp"
#include "green.hpp"

namespace tensord::python {

// A call of the library on a stack of its own, which an event loop advances step by step: where the call would sleep,
// its step ends. So asyncio gets the very code that threads run, and needs no thread. See _sleepers.py.
class Attempt final : public Scheduler {
 public:
  // The work runs without the GIL, and must not call Python, which would not know the stack. So it also must not drop
  // the last handle on anything of Python's. It returns what makes its result into an object.
  using Finish = std::function<nb::object()>;
  using Work = std::function<Finish()>;

  explicit Attempt(Work work);
  ~Attempt();

  // Returns None once it is done, and otherwise the arguments of Scheduler::sleep(), with seconds for the deadline.
  // A timeout above 0 replaces the call's own, as far as a silent daemon is concerned.
  nb::object step(const PyWakeQueue& wake_queue, double timeout);
  nb::object result();
  // Ends the call as an interrupt would, if it has not ended.
  void cancel() noexcept;

 private:
  static void run() noexcept;
  void resume() noexcept;
  void sleep(SleeperId sleeper, int descriptor, Nanos deadline) override;
  [[nodiscard]] const void* task() const override { return this; }

  Work work_;
  Finish finish_;
  std::exception_ptr failure_;
  const std::uint32_t fork_depth_;
  MappedFile stack_;  // Only while the call is under way.
  ucontext_t own_{};
  ucontext_t caller_{};
  CallContext context_{.interruptible = false};
  bool done_ = false;
  bool cancelled_ = false;

  SleeperId sleeper_ = 0;
  int descriptor_ = -1;
  Nanos deadline_ = 0;
};

// `convert` gets what `call` returns, with the GIL.
template <class Call, class Convert>
Attempt* make_attempt(Call call, Convert convert) {
  return new Attempt([call = std::move(call), convert]() -> Attempt::Finish {
    return [result = call(), convert]() mutable -> nb::object { return convert(std::move(result)); };
  });
}

void bind_attempt(nb::module_& module);

}  // namespace tensord::python
