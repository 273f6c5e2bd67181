// A decorator for Client.empty, which serves its commonest call without entering the Python function. That function's
// frame and keyword defaults take longer than the allocation does.

#include <nanobind/nanobind.h>
#include <structmember.h>

#include "bindings.hpp"
#include "session/client_state.hpp"
#include "tensor/layout.hpp"

namespace tensord::python {
namespace {

// There is one, which lives as long as the process.
struct QuickEmpty {
  PyObject head;
  vectorcallfunc call;
  PyObject* function;
  PyObject* native_name;
};

// An int or a short tuple of them. Nothing else is looked at, since that might run code which must run only once.
std::optional<Dims> plain_shape(PyObject* shape, std::span<std::int64_t> extents) {
  const bool is_tuple = PyTuple_CheckExact(shape);
  const Py_ssize_t rank = is_tuple ? PyTuple_Size(shape) : 1;
  if (rank > std::ssize(extents)) return std::nullopt;
  for (Py_ssize_t axis = 0; axis < rank; ++axis) {
    PyObject* extent = is_tuple ? PyTuple_GetItem(shape, axis) : shape;
    if (!PyLong_CheckExact(extent)) return std::nullopt;
    int overflow = 0;  // The extent is then -1, which no tensor has.
    extents[axis] = PyLong_AsLongLongAndOverflow(extent, &overflow);
  }
  return Dims(extents.data(), rank);
}

// Null unless the client's cache has a buffer. Errors are left for the function to raise.
PyObject* from_cache(const QuickEmpty& self, PyObject* client, PyObject* shape, PyObject* dtype) noexcept try {
  static const nb::handle native_type = nb::type<Client>();
  std::array<std::int64_t, Layout::kInlineRank> extents;
  const std::optional<Dims> dims = plain_shape(shape, extents);
  if (!dims || !PyUnicode_CheckExact(dtype)) return nullptr;
  const nb::object native = nb::getattr(client, self.native_name);
  if (!native.type().is(native_type)) return nullptr;
  nb::object tensor = make_object<PyTensor>();
  const bool is_made = detail::allocate_at_once(*nb::inst_ptr<Client>(native), *dims, dtype_argument(dtype),
                                                nb::inst_ptr<PyTensor>(tensor)->tensor);
  return is_made ? tensor.release().ptr() : nullptr;
} catch (const std::exception&) {
  return nullptr;
}

PyObject* call_quick_empty(PyObject* callable, PyObject* const* arguments, std::size_t count, PyObject* keywords) {
  const auto& self = *reinterpret_cast<QuickEmpty*>(callable);
  if (keywords == nullptr && PyVectorcall_NARGS(count) == 3) {
    if (PyObject* tensor = from_cache(self, arguments[0], arguments[1], arguments[2])) return tensor;
  }
  return PyObject_Vectorcall(self.function, arguments, count, keywords);
}

// A direct call does not come here. Whoever else looks, as help() does, finds the function itself.
PyObject* get_quick_empty(PyObject* callable, PyObject* instance, PyObject* type) {
  PyObject* function = reinterpret_cast<QuickEmpty*>(callable)->function;
  const auto get = reinterpret_cast<descrgetfunc>(PyType_GetSlot(Py_TYPE(function), Py_tp_descr_get));
  return get(function, instance, type);
}

// For those who look in the class's dictionary. With the function's __class__, unittest.mock takes it for a method.
PyObject* attribute_of_quick_empty(PyObject* callable, PyObject* name) {
  return PyObject_GetAttr(reinterpret_cast<QuickEmpty*>(callable)->function, name);
}

nb::object make_quick_empty(const nb::callable& function) {
  static std::array<PyMemberDef, 2> members{
      {{"__vectorcalloffset__", T_PYSSIZET, offsetof(QuickEmpty, call), READONLY}}};
  static std::array<PyType_Slot, 5> slots{{{Py_tp_call, reinterpret_cast<void*>(PyVectorcall_Call)},
                                           {Py_tp_descr_get, reinterpret_cast<void*>(get_quick_empty)},
                                           {Py_tp_getattro, reinterpret_cast<void*>(attribute_of_quick_empty)},
                                           {Py_tp_members, members.data()}}};
  static PyType_Spec spec{"tensord._core.QuickEmpty", sizeof(QuickEmpty), 0,
                          Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_VECTORCALL | Py_TPFLAGS_METHOD_DESCRIPTOR |
                              Py_TPFLAGS_IMMUTABLETYPE | Py_TPFLAGS_DISALLOW_INSTANTIATION,
                          slots.data()};
  if (PyType_GetSlot(Py_TYPE(function.ptr()), Py_tp_descr_get) == nullptr) throw nb::type_error("it takes a function");
  const nb::object type = nb::steal(PyType_FromSpec(&spec));
  if (!type) throw nb::python_error();
  nb::object made = nb::steal(PyType_GenericAlloc(reinterpret_cast<PyTypeObject*>(type.ptr()), 0));
  if (!made) throw nb::python_error();
  auto& self = *reinterpret_cast<QuickEmpty*>(made.ptr());
  self.call = call_quick_empty;
  self.function = function.inc_ref().ptr();
  self.native_name = PyUnicode_InternFromString("_native");
  return made;
}

}  // namespace

void bind_quick_empty(nb::module_& module) { module.def("quick_empty", make_quick_empty); }

}  // namespace tensord::python
