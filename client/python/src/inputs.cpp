// From Python's arrays to tensors. What needs more than the buffer protocol goes through tensord._foreign first.

#include "base/text.hpp"
#include "bindings.hpp"
#include "buffer_formats.hpp"
#include "tensors/tensor_access.hpp"

namespace tensord::python {
namespace {

// Empty if the object has no buffer of a known element type.
Tensor wrap_buffer(nb::handle object) {
  if (PyObject_CheckBuffer(object.ptr()) == 0) return {};
  // A masked array's buffer would show the masked elements too. Such arrays are classes written in Python.
  if (PyType_HasFeature(Py_TYPE(object.ptr()), Py_TPFLAGS_HEAPTYPE) != 0 && nb::hasattr(object, "mask")) return {};
  const auto release = [](Py_buffer* acquired) {
    PyBuffer_Release(acquired);
    delete acquired;
  };
  std::unique_ptr<Py_buffer, decltype(release)> view(new Py_buffer{});
  if (PyObject_GetBuffer(object.ptr(), view.get(), PyBUF_RECORDS_RO) != 0) {
    PyErr_Clear();
    return {};
  }
  const std::optional<DType> dtype = dtype_of_format(view->format != nullptr ? view->format : "B", view->itemsize);
  // NumPy's scalars of dates and of types from other packages show themselves as plain bytes.
  if (!dtype || (*dtype == DType::uint8 && view->ndim == 1 && PySequence_Check(object.ptr()) == 0 &&
                 nb::hasattr(object, "dtype")))
    return {};

  WrapOptions options{.writable = view->readonly == 0,
                      .deleter = python_deleter([release, acquired = view.get()] { release(acquired); })};
  if (view->strides != nullptr) options.strides.assign(view->strides, view->strides + view->ndim);
  Tensor tensor = wrap(view->buf, Dims(view->shape, view->ndim), *dtype, std::move(options));
  static_cast<void>(view.release());
  return tensor;
}

Tensor part_of_value(nb::handle object) {
  Tensor tensor = tensor_argument(object);
  if (!tensor.is_external() || tensor.writable()) return tensor;
  const Tensor exporter = exporter_of(object);
  if (!exporter || exporter.memory() == Memory::mem) return tensor;

  const detail::TensorState& base = detail::state_of(exporter);
  const std::uint64_t offset = static_cast<const std::byte*>(tensor.raw_data()) - base.storage->data();
  if (offset > base.storage->length()) return tensor;
  Layout layout = detail::state_of(tensor).layout.at_offset(offset);
  layout.require_within(base.storage->length());
  return detail::view_of(base, std::move(layout));
}

Bundle bundle_of(nb::handle items) {
  std::vector<Bundle::Entry> entries;
  for (const nb::handle item : items) {
    const std::string key = text_argument(item[0], "a key");
    try {
      entries.emplace_back(key, part_of_value(item[1]));
    } catch (const Error& error) {
      fail(error.code(), "under the key ", quote(key), ": ", error.what());
    }
  }
  return entries;
}

}  // namespace

Tensor tensor_argument(nb::handle object) {
  if (nb::isinstance<PyTensor>(object)) return nb::cast<const PyTensor&>(object).tensor;
  if (Tensor tensor = wrap_buffer(object)) return tensor;

  // It returns a refusal instead of raising it, so that the key can be added.
  const nb::object adapted = from_package("_foreign", "adapt")(object);
  if (nb::hasattr(adapted, "reason")) {
    fail(nb::cast<bool>(adapted.attr("unsupported")) ? Code::unsupported : Code::invalid_argument,
         printable(nb::cast<std::string>(adapted.attr("reason"))));
  }
  const nb::object source = adapted.attr("source");
  const Tensor tensor = PyCapsule_CheckExact(source.ptr()) ? from_capsule(source) : wrap_buffer(source);
  if (!tensor) fail(Code::invalid_argument, "the array's elements are of no type that a tensor can have");
  const nb::object dtype = adapted.attr("dtype");
  return dtype.is_none() ? tensor : detail::reinterpreted(tensor, dtype_argument(dtype));
}

Value value_argument(nb::handle object) try {
  if (nb::isinstance<PyTensor>(object)) {
    const auto& tensor = nb::cast<const PyTensor&>(object);
    Value value(tensor.tensor);
    detail::TensorAccess::annotate(value, tensor.meta, tensor.revision);
    return value;
  }
  if (PyObject_CheckBuffer(object.ptr()) != 0) return part_of_value(object);
  if (PyDict_CheckExact(object.ptr())) return bundle_of(object.attr("items")());
  const nb::object native = nb::getattr(object, "_native", nb::none());
  if (!nb::isinstance<PyBundle>(native)) {
    const nb::object items = from_package("_foreign", "items_of")(object);
    return items.is_none() ? Value(part_of_value(object)) : Value(bundle_of(items));
  }
  const auto& bundle = nb::cast<const PyBundle&>(native);
  Value value(bundle.bundle);
  detail::TensorAccess::annotate(value, bundle.meta, bundle.revision);
  return value;
} catch (const Error& error) {
  if (error.code() != Code::invalid_argument) throw;
  fail(error.code(), error.what(), "; or use tensord.pack(), which makes a value of other objects");
}

}  // namespace tensord::python
