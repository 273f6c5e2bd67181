#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <tensord/tensord.hpp>

#include "gil.hpp"

// What the files of the extension module share.
namespace tensord::python {

// tensord.Tensor
struct PyTensor {
  Tensor tensor;
  Meta meta{};
  std::uint64_t revision = 0;
};

// What tensord.Bundle wraps.
struct PyBundle {
  Bundle bundle;
  Meta meta{};
  std::uint64_t revision = 0;
};

void bind_tensor(nb::module_& module);
void bind_guard(nb::module_& module);
void bind_values(nb::module_& module);
void bind_torch_export(nb::module_& module);
void bind_client(nb::module_& module);
void bind_quick_empty(nb::module_& module);
void bind_reports(nb::class_<Client>& type);
void bind_watches(nb::module_& module);
void bind_arrays(nb::module_& module);
void bind_devices(nb::module_& module);
void bind_message(nb::module_& module);
void bind_sender(nb::module_& module);
void bind_receiver(nb::module_& module);

// Without the moves that nb::cast would make: handles are large.
template <class T, class... Fields>
nb::object make_object(Fields&&... fields) {
  static const nb::handle type = nb::type<T>();
  nb::object object = nb::inst_alloc(type);
  new (nb::inst_ptr<T>(object)) T{std::forward<Fields>(fields)...};
  nb::inst_mark_ready(object);
  return object;
}

// An attribute of one of the package's Python modules, such as "_foreign".
nb::object from_package(const char* module, const char* name);

// arguments.cpp. Each says what is wrong with an argument, where nanobind would only list signatures.
std::string text_argument(nb::handle object, const char* what);
std::vector<std::int64_t> dims_argument(nb::handle object, const char* what);
DType dtype_argument(nb::handle object);
Seconds seconds_argument(nb::handle object);
Meta meta_argument(nb::handle object);
std::uint32_t claims_argument(std::int64_t claims);
std::uint32_t count_argument(nb::handle object, const char* what);
std::optional<std::uint32_t> optional_count_argument(nb::handle object, const char* what);
void* stream_argument(nb::handle object);
Placement placement_argument(nb::handle pool, nb::handle memory, nb::handle device, nb::handle stream,
                             nb::handle timeout);
// Those five, in that order.
Placement placement_argument(const nb::tuple& where);
nb::tuple to_tuple(Dims dims);

// inputs.cpp. None of them copies an array that tensord can describe.
// A Tensor as it is, and anything else as external memory.
Tensor tensor_argument(nb::handle object);
// The same for a tensor or a mapping of them, except that a read-only array of a pool's memory is a view of that.
Value value_argument(nb::handle object);

// values.cpp
nb::object to_python(Value value);

// indexing.cpp
Tensor subscript(const Tensor& tensor, nb::handle key);

// arrays.cpp
nb::object to_numpy(const Tensor& tensor, bool writable);
int export_buffer(const Tensor& tensor, Py_buffer* view, int flags) noexcept;
// The tensor whose memory the object shows, if that was exported here as an array or a buffer.
Tensor exporter_of(nb::handle object);
// Makes the NumPy arrays of these tensors' buffers as writable as the buffers now are.
void update_arrays(const Value& value);
// False if that has nothing to do, whatever the value.
bool has_arrays();

// capsules.cpp
// The consumer keeps `token` for as long as it keeps the tensor.
nb::object to_capsule(const Tensor& tensor, bool versioned, std::uint64_t flags,
                      std::shared_ptr<const void> token = {});
// 4-bit floats in pairs along the last axis, which is how torch has them. Any other tensor stays as it is.
Tensor in_pairs(const Tensor& tensor);
nb::object export_dlpack(const Tensor& whole, nb::handle stream, nb::handle max_version, nb::handle device,
                         nb::handle copy);
Tensor from_capsule(nb::handle capsule);

// cuda_array.cpp
nb::dict cuda_array_interface(const Tensor& tensor);

}  // namespace tensord::python
