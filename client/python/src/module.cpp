// The module, its errors, and how its waits are interrupted.

#include "attempt.hpp"
#include "base/fail.hpp"
#include "base/interrupt.hpp"
#include "bindings.hpp"

namespace tensord::python {
namespace {

void check_signals() {
  const WithGil gil;
  if (PyErr_CheckSignals() != 0) throw nb::python_error();
}

void translate(const std::exception_ptr& exception, void* classes) {
  try {
    std::rethrow_exception(exception);
  } catch (const Error& error) {
    const std::string code(to_string(error.code()));
    PyErr_SetString(PyDict_GetItemString(static_cast<PyObject*>(classes), code.c_str()), error.what());
  }
}

}  // namespace

nb::object from_package(const char* module, const char* name) {
  return nb::module_::import_(cat("tensord.", module).c_str()).attr(name);
}

}  // namespace tensord::python

NB_MODULE(_core, module) {  // NOLINT(performance-unnecessary-value-param)
  using namespace tensord;
  using namespace tensord::python;

  // Tensors in globals and in daemon threads outlive the module, and that is no leak.
  nb::set_leak_warnings(false);
  interrupt_check = check_signals;
  nb::register_exception_translator(translate, from_package("_errors", "BY_CODE").release().ptr());

  module.attr("version") = version();
  bind_attempt(module);
  bind_arrays(module);
  bind_guard(module);
  bind_tensor(module);
  bind_values(module);
  bind_torch_export(module);
  bind_client(module);
  bind_quick_empty(module);
  bind_watches(module);
  bind_message(module);
  bind_sender(module);
  bind_receiver(module);
  bind_devices(module);
}
