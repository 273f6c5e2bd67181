// What tensord.Watch wraps. Its types and documentation are in _watch.py.

#include "attempt.hpp"
#include "bindings.hpp"

namespace tensord::python {
namespace {

using namespace nb::literals;

nb::object event_to_python(const NameEvent& event) { return nb::make_tuple(event.name, event.revision, event.removed); }

}  // namespace

void bind_watches(nb::module_& module) {
  nb::class_<Watch>(module, "Watch")
      .def(
          "recv",
          [](const Watch& watch, nb::handle timeout) {
            return event_to_python(
                without_gil([&, seconds = seconds_argument(timeout)] { return watch.recv(seconds); }));
          },
          "timeout"_a.none())
      .def(
          "begin_recv",
          [](const Watch& watch, nb::handle timeout) {
            return make_attempt([watch, seconds = seconds_argument(timeout)] { return watch.recv(seconds); },
                                event_to_python);
          },
          "timeout"_a.none())
      .def("synced", [](const Watch& watch) { return watch.synced(); })
      .def("close", [](Watch& watch) { without_gil([&] { watch.close(); }); });
  module.def(
      "watch",
      [](const Client& client, nb::handle prefix) {
        return without_gil([&, text = text_argument(prefix, "a prefix")] { return client.watch(text); });
      },
      "client"_a, "prefix"_a.none());
}

}  // namespace tensord::python
