#include "guard.hpp"

#include "base/fail.hpp"
#include "tensors/tensor_access.hpp"

namespace tensord::python {

nb::object PyGuard::enter() {
  if (!tensor_) fail(Code::closed, "a guard can be entered once; call read() or write() again");
  const Tensor tensor = std::move(tensor_);
  on_device_ = detail::is_on_device(tensor);
  // Made first: if NumPy lacks the dtype, no write has begun and the version stays.
  nb::object array = on_device_ ? nb::cast(PyTensor{tensor}) : to_numpy(tensor, exclusive_);
  if (exclusive_) {
    torn_ = writing_.emplace(without_gil([&] { return tensor.write(timeout_); })).torn();
    return array;
  }
  ReadGuard guard = without_gil([&] { return tensor.read(timeout_); });
  torn_ = guard.torn();
  if (torn_ && !allow_torn_) {
    PyErr_SetString(from_package("_errors", "Torn").ptr(),
                    "the tensor is torn: a process died while writing it. Write it again, or read(allow_torn=True)");
    throw nb::python_error();
  }
  reading_.emplace(std::move(guard));
  return array;
}

void PyGuard::exit(bool failing) {
  std::optional<WriteGuard> writing = std::exchange(writing_, std::nullopt);
  std::optional<ReadGuard> reading = std::exchange(reading_, std::nullopt);
  const auto leave = [&] {
    writing.reset();
    if (reading && !failing) reading->close();
    reading.reset();
  };
  // On a GPU it waits for the tensor's streams.
  on_device_ ? without_gil(leave) : leave();
}

void bind_guard(nb::module_& module) {
  nb::class_<PyGuard>(module, "Guard",
                      "A tensor's lock, from read() or write(). Entering it in `with` takes the lock and gives a NumPy "
                      "array, or for a GPU tensor the tensor itself.")
      .def("__enter__", &PyGuard::enter)
      .def("__exit__",
           [](PyGuard& self, const nb::args& exception) { self.exit(!exception.empty() && !exception[0].is_none()); })
      .def_prop_ro("torn", &PyGuard::torn,
                   "Whether a process had died while writing these bytes when the guard was entered.");
}

}  // namespace tensord::python
