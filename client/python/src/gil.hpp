#pragma once

#include <nanobind/nanobind.h>
#include <unistd.h>

#include <functional>

#include "green.hpp"

namespace tensord::python {

// While the interpreter shuts down, it ends any other thread that asks for the GIL by unwinding its stack, which would
// abort the process in a destructor. Such a thread sleeps until the exit instead.
template <class Acquire>
void acquire_or_sleep(Acquire acquire) noexcept {
  try {
    acquire();
  } catch (...) {
    while (true) ::pause();
  }
}

class WithoutGil {
 public:
  WithoutGil() = default;
  WithoutGil(const WithoutGil&) = delete;
  WithoutGil& operator=(const WithoutGil&) = delete;
  ~WithoutGil() {
    acquire_or_sleep([this] { PyEval_RestoreThread(state_); });
  }

 private:
  PyThreadState* state_ = PyEval_SaveThread();
};

// Runs the work while other Python threads may, and other greenlets when it waits. It must own copies of the handles
// that it uses, because one of them may close the objects that these came from.
template <class Work>
decltype(auto) without_gil(const Work& work) {
  const GreenCall green;
  const WithoutGil released;
  return work();
}

// Takes the GIL on any thread, whether it has it or not.
class WithGil {
 public:
  WithGil() {
    acquire_or_sleep([this] { state_ = PyGILState_Ensure(); });
  }
  WithGil(const WithGil&) = delete;
  WithGil& operator=(const WithGil&) = delete;
  ~WithGil() { PyGILState_Release(state_); }

 private:
  // Python's code may call the library again.
  OtherCalls other_calls_;
  PyGILState_STATE state_{};
};

// A deleter that lets go of something of Python's, from any thread. After the interpreter's end there is nothing to do.
inline std::function<void()> python_deleter(std::function<void()> release) {
  return [release = std::move(release)] {
    if (Py_IsInitialized() == 0) return;
    const WithGil gil;
    release();
  };
}

}  // namespace tensord::python
