#include "green.hpp"

#include "base/fail.hpp"
#include "bindings.hpp"
#include "threads/fork_exclusion.hpp"

namespace tensord::python {

// Every call asks, so it looks only when modules have come or gone.
bool GreenCall::gevent_is_loaded() {
  static const nb::handle modules = nb::borrow(PyImport_GetModuleDict()).release();
  static Py_ssize_t modules_seen = 0;
  static bool loaded = false;
  if (!loaded && std::exchange(modules_seen, PyDict_Size(modules.ptr())) != PyDict_Size(modules.ptr()))
    loaded = PyDict_GetItemString(modules.ptr(), "gevent.event") != nullptr;
  return loaded;
}

void GreenCall::begin() {
  // Not a static with an initialiser, whose lock could be waited for with the GIL in hand.
  static constinit PyObject* find = nullptr;
  if (find == nullptr) find = from_package("_sleepers", "of_greenlet").release().ptr();
  const nb::object found = nb::handle(find)();
  if (found.is_none()) return;
  task_ = found[1].is_none() ? nullptr : found[1].ptr();
  queue = nb::cast<const PyWakeQueue&>(found[0].attr("queue")).queue;
  sleepers_ = found[0];
  outer_ = std::exchange(call_context().scheduler, this);
}

void GreenCall::sleep(SleeperId sleeper, int descriptor, Nanos deadline) {
  const std::uint32_t forks = detail::fork_depth;
  {
    const WithGil gil;
    sleepers_.attr("sleep")(sleeper, descriptor, to_seconds(time_until(deadline, monotonic_now())));
  }
  if (forks != detail::fork_depth) fail(Code::closed, "the call stayed with the parent of a fork; make it again");
}

}  // namespace tensord::python
