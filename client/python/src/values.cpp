// Bundles, and the functions on values that need no client.

#include <cstring>

#include "base/fail.hpp"
#include "bindings.hpp"
#include "exported_memory.hpp"
#include "tensor/convert.hpp"
#include "tensors/tensor_access.hpp"

namespace tensord::python {
namespace {

using namespace nb::literals;

void bind_bundle(nb::module_& module) {
  nb::class_<PyBundle>(module, "Bundle")
      .def(
          "__init__",
          [](PyBundle* self, nb::handle tensors, nb::handle meta, std::uint64_t revision) {
            new (self) PyBundle{value_argument(tensors).bundle(), meta_argument(meta), revision};
          },
          "tensors"_a, "meta"_a.none(), "revision"_a)
      .def_ro("meta", &PyBundle::meta)
      .def_ro("revision", &PyBundle::revision)
      .def_prop_ro("nbytes", [](const PyBundle& self) { return self.bundle.nbytes(); })
      .def("__len__", [](const PyBundle& self) { return self.bundle.size(); })
      .def("contains", [](const PyBundle& self, std::string_view key) { return self.bundle.contains(key); })
      .def("tensor", [](const PyBundle& self, std::string_view key) { return PyTensor{self.bundle[key]}; })
      .def("keys",
           [](const PyBundle& self) {
             nb::list keys;
             for (const Bundle::Entry& entry : self.bundle) keys.append(entry.first);
             return keys;
           })
      .def("numpy", [](const PyBundle& self) {
        nb::dict arrays;
        for (const auto& [key, tensor] : self.bundle) arrays[nb::cast(key)] = to_numpy(tensor, true);
        return arrays;
      });
}

PyTensor from_bytes(const nb::bytes& bytes, nb::handle shape, nb::handle dtype, nb::handle meta,
                    std::uint64_t revision) {
  const Tensor tensor = empty(dims_argument(shape, "a shape"), dtype_argument(dtype));
  if (bytes.size() != tensor.nbytes()) fail(Code::invalid_argument, "the pickled tensor is damaged: its size is wrong");
  without_gil([&, data = bytes.c_str()] { std::memcpy(tensor.mutable_raw_data(), data, tensor.nbytes()); });
  return {tensor, meta_argument(meta), revision};
}

// Any part of a tensor's buffer, with any dtype. `number` tells it from the buffer's other tensors.
PyTensor in_buffer_of(const PyTensor& other, nb::handle dtype, nb::handle shape, nb::handle strides,
                      std::uint64_t offset, std::uint32_t number) {
  const detail::StorageRef& storage = detail::state_of(other.tensor).storage;
  Layout layout(dtype_argument(dtype), dims_argument(shape, "a shape"), dims_argument(strides, "strides"), offset);
  layout.require_within(storage->length());
  return {detail::make_tensor({storage, std::move(layout), number})};
}

// Fills each target from its source, converting floats. All are contiguous, and in host memory.
void convert_into(const nb::list& targets, const nb::list& sources) {
  std::vector<Conversion> conversions;
  for (std::size_t index = 0; index < targets.size(); ++index) {
    const Tensor& to = nb::cast<const PyTensor&>(targets[index]).tensor;
    const Tensor& from = nb::cast<const PyTensor&>(sources[index]).tensor;
    if (!to.is_contiguous() || !from.is_contiguous() || to.size() != from.size() || bits_of(to.dtype()) < 8)
      fail(Code::invalid_argument, "only contiguous tensors of one size can be converted");
    conversions.push_back({static_cast<std::byte*>(to.mutable_raw_data()), to.dtype(),
                           static_cast<const std::byte*>(from.raw_data()), from.dtype(), to.size()});
  }
  without_gil([&] { convert_all(conversions); });
}

}  // namespace

nb::object to_python(Value value) {
  if (!value.is_bundle())
    return make_object<PyTensor>(std::move(detail::TensorAccess::tensor_of(value)), value.meta(), value.revision());
  return from_package("_bundle", "from_native")(PyBundle{value.bundle(), value.meta(), value.revision()});
}

void bind_values(nb::module_& module) {
  bind_bundle(module);
  module.def(
      "wrap", [](nb::handle array) { return PyTensor{tensor_argument(array)}; }, "array"_a.none());
  module.def(
      "allocate",
      [](nb::handle shape, nb::handle dtype, bool zeroed) {
        return PyTensor{(zeroed ? zeros : empty)(dims_argument(shape, "a shape"), dtype_argument(dtype))};
      },
      "shape"_a.none(), "dtype"_a.none(), "zeroed"_a);
  module.def(
      "save",
      [](nb::handle object, const nb::bytes& path) {
        const Value value = value_argument(object);
        without_gil([&, file = std::string(path.c_str(), path.size())] { save(value, file); });
      },
      "value"_a.none(), "path"_a);
  module.def("exported_at", [](std::uintptr_t address, std::uint64_t length) {
    Tensor bytes = ExportedMemory::at(address, length);
    return bytes ? std::optional(PyTensor{std::move(bytes)}) : std::nullopt;
  });
  module.def("convert_into", convert_into);
  module.def("from_bytes", from_bytes);
  module.def("in_buffer_of", in_buffer_of);
}

}  // namespace tensord::python
