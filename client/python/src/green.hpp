#pragma once

#include <nanobind/nanobind.h>

#include "base/call_context.hpp"
#include "base/scheduler.hpp"

namespace tensord::python {

namespace nb = nanobind;

// _core._WakeQueue
struct PyWakeQueue {
  std::shared_ptr<WakeQueue> queue = std::make_shared<WakeQueue>();
};

// For the length of a call: has its waits yield to other greenlets, if this thread runs gevent. Needs the GIL.
class GreenCall final : public Scheduler {
 public:
  GreenCall() {
    if (gevent_is_loaded()) begin();
  }
  ~GreenCall() {
    if (sleepers_) call_context().scheduler = outer_;
  }

 private:
  static bool gevent_is_loaded();
  void begin();
  void sleep(SleeperId sleeper, int descriptor, Nanos deadline) override;
  [[nodiscard]] const void* task() const override { return task_; }

  nb::object sleepers_;
  const void* task_ = nullptr;
  Scheduler* outer_ = nullptr;
};

}  // namespace tensord::python
