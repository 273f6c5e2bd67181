// tensord.Tensor

#include "base/fail.hpp"
#include "guard.hpp"
#include "tensors/dlpack_abi.hpp"

namespace tensord::python {
namespace {

using namespace nb::literals;
using TensorClass = nb::class_<PyTensor>;

template <class Result>
auto fact(Result (Tensor::*getter)() const) {
  return [getter](const PyTensor& self) { return (self.tensor.*getter)(); };
}

// Both `view(2, 3)` and `view((2, 3))`.
std::vector<std::int64_t> dims_from(const nb::args& arguments, const char* what) {
  return dims_argument(arguments.size() == 1 ? arguments[0] : nb::handle(arguments), what);
}

std::uint64_t ref_count(const PyTensor& self) {
  return without_gil([tensor = self.tensor] { return tensor.ref_count() - 1; });
}

bool can_mut(const PyTensor& self) { return self.tensor.writable() && ref_count(self) == 1; }

nb::bytes to_bytes(const PyTensor& self) {
  const Tensor tensor = self.tensor;
  auto bytes = nb::steal<nb::bytes>(PyBytes_FromStringAndSize(nullptr, static_cast<Py_ssize_t>(tensor.nbytes())));
  if (!bytes.is_valid()) throw nb::python_error();
  char* data = PyBytes_AsString(bytes.ptr());
  without_gil([&] { wrap(data, tensor.shape(), tensor.dtype()).copy_from(tensor); });
  return bytes;
}

void bind_facts(TensorClass& type) {
  const auto optional = [](const std::string& text) { return text.empty() ? std::nullopt : std::optional(text); };
  type.def_prop_ro(
          "shape", [](const PyTensor& self) { return to_tuple(self.tensor.shape()); }, "The extent of each axis.")
      .def_prop_ro(
          "strides", [](const PyTensor& self) { return to_tuple(self.tensor.strides()); },
          "The step along each axis, in bytes. It is empty for the packed dtypes of 4 and 6 bits.")
      .def_prop_ro(
          "ndim", [](const PyTensor& self) { return self.tensor.shape().size(); }, "The number of axes.")
      .def_prop_ro(
          "dtype", [](const PyTensor& self) { return to_string(self.tensor.dtype()); },
          "The element type's name as torch spells it, such as 'bfloat16'.")
      .def_prop_ro("size", fact(&Tensor::size), "The number of elements.")
      .def_prop_ro("nbytes", fact(&Tensor::nbytes), "The size of the elements, in bytes.")
      .def_prop_ro("offset", fact(&Tensor::offset), "Where the first element lies, in bytes from the buffer's start.")
      .def_prop_ro(
          "memory", [](const PyTensor& self) { return to_string(self.tensor.memory()); },
          "The kind of memory that it lies in: 'shm', 'dma', 'cuda' or 'mem'.")
      .def_prop_ro("device", fact(&Tensor::device), "The device that it is on: 'cpu' or 'cuda:N'.")
      .def_prop_ro(
          "pool", [=](const PyTensor& self) { return optional(self.tensor.pool()); },
          "The name of its pool, or None for the process's own heap and for external memory.")
      .def_prop_ro("writable", fact(&Tensor::writable), "Whether this handle may write the elements.")
      .def_prop_ro("is_external", fact(&Tensor::is_external), "Whether it wraps memory that tensord did not allocate.")
      .def_prop_ro("is_contiguous", fact(&Tensor::is_contiguous), "Whether it is in row-major order, with no gaps.")
      .def_prop_ro(
          "shm_name", [=](const PyTensor& self) { return optional(self.tensor.shm_name()); },
          "The name under which shm_open finds its segment, or None unless the pool has POSIX backing.")
      .def_prop_ro(
          "shm_offset",
          [](const PyTensor& self) {
            return self.tensor.shm_name().empty() ? std::nullopt : std::optional(self.tensor.shm_offset());
          },
          "Where the first element lies in the segment named shm_name.")
      .def_ro("meta", &PyTensor::meta, "The strings that were put with it, if it came from a name.")
      .def_ro("revision", &PyTensor::revision, "The revision of the name that it came from, or 0.")
      .def(
          "data_ptr", [](const PyTensor& self) { return reinterpret_cast<std::uintptr_t>(self.tensor.raw_data()); },
          "The address of the first element.")
      .def("__repr__", [](const PyTensor& self) { return to_string(self.tensor); })
      .def("__bool__", [](const PyTensor&) { return true; })
      .def("__len__", [](const PyTensor& self) {
        if (self.tensor.shape().empty()) throw nb::type_error("a scalar tensor has no length");
        return self.tensor.shape()[0];
      });
}

void bind_exports(TensorClass& type) {
  type.def(
          "numpy", [](const PyTensor& self) { return to_numpy(self.tensor, true); },
          "A NumPy array of the same bytes, read-only if the tensor is. It keeps them alive.")
      .def(
          "torch",
          [](nb::handle self) {
            return nb::object(from_package("_torch_bridge", "to_torch")(nb::make_tuple(self))[0]);
          },
          "A torch tensor of the same bytes. In read-only host memory it is copy-on-write: what torch writes stays in "
          "it.")
      .def("tobytes", to_bytes, "A copy of the elements, in row-major order.")
      .def(
          "__array__",
          [](nb::handle self, nb::handle dtype, nb::handle copy) {
            return from_package("_foreign", "as_array")(self, dtype, copy);
          },
          "dtype"_a = nb::none(), "copy"_a = nb::none())
      .def(
          "__dlpack__",
          [](const PyTensor& self, nb::handle stream, nb::handle max_version, nb::handle device, nb::handle copy) {
            return export_dlpack(self.tensor, stream, max_version, device, copy);
          },
          nb::kw_only(), "stream"_a = nb::none(), "max_version"_a = nb::none(), "dl_device"_a = nb::none(),
          "copy"_a = nb::none())
      .def("__dlpack_device__",
           [](const PyTensor& self) {
             const DLDevice device = dlpack::device_of(self.tensor);
             return nb::make_tuple(device.device_type, device.device_id);
           })
      .def_prop_ro("__cuda_array_interface__", [](const PyTensor& self) { return cuda_array_interface(self.tensor); })
      .def(
          "use_on",
          [](const PyTensor& self, nb::handle stream) {
            without_gil([tensor = self.tensor, handle = stream_argument(stream)] { tensor.use_on(handle); });
          },
          "stream"_a.none(),
          "Says that a CUDA stream is about to use the tensor. It waits for the tensor's other streams, and publishing "
          "or reusing the buffer waits for it. It must outlive the tensor and its exports.")
      .def(
          "pin", [](const PyTensor& self) { return without_gil([tensor = self.tensor] { return tensor.pin(); }); },
          "Page-locks the shm segment that the tensor lies in. Returns False if the CUDA driver refuses.")
      .def_prop_ro("is_pinned", fact(&Tensor::is_pinned), "Whether its memory is page-locked, as by pin().");
}

void bind_views(TensorClass& type) {
  type.def(
          "__getitem__", [](const PyTensor& self, nb::handle key) { return PyTensor{subscript(self.tensor, key)}; },
          "key"_a.none())
      .def(
          "view",
          [](const PyTensor& self, const nb::args& shape) {
            return PyTensor{self.tensor.view(dims_from(shape, "a shape"))};
          },
          "The same elements in another shape; one extent may be -1. It never copies.")
      .def(
          "permute",
          [](const PyTensor& self, const nb::args& axes) {
            return PyTensor{self.tensor.permute(dims_from(axes, "axes"))};
          },
          "A view with the axes in this order.")
      .def(
          "as_strided",
          [](const PyTensor& self, nb::handle shape, nb::handle strides, std::int64_t offset) {
            return PyTensor{
                self.tensor.as_strided(dims_argument(shape, "a shape"), dims_argument(strides, "strides"), offset)};
          },
          "shape"_a, "strides"_a, "offset"_a = 0,
          "Any view inside the buffer. Strides and offset are in bytes, from this tensor's first element.")
      .def("__copy__", [](const PyTensor& self) { return self; });
}

void bind_copies(TensorClass& type) {
  type.def(
          "clone",
          [](const PyTensor& self, nb::handle pool, nb::handle memory, nb::handle device, nb::handle stream,
             nb::handle timeout) {
            const Placement placement = placement_argument(pool, memory, device, stream, timeout);
            return PyTensor{without_gil([&, tensor = self.tensor] { return tensor.clone(placement); })};
          },
          nb::kw_only(), "pool"_a = nb::none(), "memory"_a = nb::none(), "device"_a = nb::none(),
          "stream"_a = nb::none(), "timeout"_a.none() = 0,
          "A contiguous, writable copy, by default where this tensor is.")
      .def(
          "to",
          [](const PyTensor& self, nb::handle device, nb::handle pool, nb::handle memory, nb::handle stream,
             nb::handle timeout) {
            const Placement placement = placement_argument(pool, memory, device, stream, timeout);
            return PyTensor{without_gil([&, tensor = self.tensor] { return tensor.to(placement); })};
          },
          "device"_a = nb::none(), nb::kw_only(), "pool"_a = nb::none(), "memory"_a = nb::none(),
          "stream"_a = nb::none(), "timeout"_a.none() = 0,
          "A copy on the given device, pool or kind of memory, or just another handle if the tensor is already there.")
      .def(
          "copy_from",
          [](const PyTensor& self, nb::handle array) {
            const Tensor source = tensor_argument(array);
            without_gil([&, tensor = self.tensor] { tensor.copy_from(source); });
          },
          "array"_a.none(),
          "Overwrites the elements with those of an array of the same dtype and shape, and increments the version.")
      .def("__deepcopy__", [](const PyTensor& self, nb::handle /*memo*/) {
        return PyTensor{without_gil([tensor = self.tensor] { return tensor.clone(); }), self.meta, self.revision};
      });
}

void bind_ownership(TensorClass& type) {
  type.def(
          "read",
          [](const PyTensor& self, nb::handle timeout, bool allow_torn) {
            return PyGuard(self.tensor, false, seconds_argument(timeout), allow_torn);
          },
          "timeout"_a = nb::none(), nb::kw_only(), "allow_torn"_a = false,
          "A Guard for reading, to use in `with`. Readers share the lock, across threads and processes. If a writer "
          "has died half-way, entering raises Torn until the tensor is rewritten, unless `allow_torn` is set.")
      .def(
          "write",
          [](const PyTensor& self, nb::handle timeout) {
            return PyGuard(self.tensor, true, seconds_argument(timeout), true);
          },
          "timeout"_a = nb::none(),
          "A Guard for writing, to use in `with`. It has the lock alone, and leaving it increments the version.")
      .def_prop_ro("version", fact(&Tensor::version),
                   "A count of the writes to the buffer. It starts at 0, and is the same for every holder.")
      .def("increment_version", fact(&Tensor::increment_version),
           "Tells other holders of a write that took no guard, and returns the new version.")
      .def_prop_rw(
          "grad",
          [](const PyTensor& self) {
            Tensor gradient = without_gil([tensor = self.tensor] { return tensor.grad(); });
            return gradient ? std::optional(PyTensor{std::move(gradient)}) : std::nullopt;
          },
          [](const PyTensor& self, nb::handle array) {
            const Tensor gradient = array.is_none() ? Tensor() : tensor_argument(array);
            without_gil([&, tensor = self.tensor] { tensor.set_grad(gradient); });
          },
          nb::for_setter("gradient"_a.none()),
          "The gradient that every holder sees, or None. Assign one of the same shape.")
      .def_prop_ro("ref_count", ref_count,
                   "The number of this process's handles and exported arrays, plus one for each other holder.")
      .def("can_mut", can_mut, "Whether it is writable and ref_count is 1.")
      .def(
          "make_mut",
          [](nb::handle object) {
            auto& self = nb::cast<PyTensor&>(object);
            if (!can_mut(self)) self.tensor = without_gil([tensor = self.tensor] { return tensor.clone(); });
            return nb::borrow(object);
          },
          "Points this handle at a private copy, unless can_mut() is true already. Returns the handle.")
      .def(
          "reclaim",
          [](const PyTensor& self, nb::handle timeout) {
            const Tensor tensor = self.tensor;
            without_gil([&, limit = seconds_argument(timeout)] { tensor.reclaim(limit); });
            update_arrays(tensor);
          },
          "timeout"_a = nb::none(), "Waits until no other holder is left, and makes the same bytes writable again.")
      .def(
          "share",
          [](const PyTensor& self, nb::handle ttl, std::int64_t claims) {
            const ShareOptions options{.ttl = seconds_argument(ttl), .claims = claims_argument(claims)};
            return without_gil([&, tensor = self.tensor] { return tensor.share(options); });
          },
          "ttl"_a.none() = 60, "claims"_a = 1,
          "Returns a ticket: a string that Client.claim exchanges for the tensor, `claims` times within `ttl` seconds. "
          "A writable tensor is shared for writing.")
      .def(
          "close", [](PyTensor& self) { self.tensor.close(); },
          "Drops this handle. Views and exported arrays stay valid.")
      .def("__enter__", [](nb::handle self) { return nb::borrow(self); })
      .def("__exit__", [](PyTensor& self, const nb::args&) { self.tensor.close(); });
}

int get_buffer(PyObject* self, Py_buffer* view, int flags) {
  return export_buffer(nb::inst_ready(self) ? nb::inst_ptr<PyTensor>(self)->tensor : Tensor(), view, flags);
}

// Without this slot, numpy.frombuffer keeps only the Tensor, which can be closed, and not the buffer that it gave.
void release_buffer(PyObject* /*self*/, Py_buffer* /*view*/) {}

}  // namespace

void bind_tensor(nb::module_& module) {
  static constinit std::array<PyType_Slot, 3> slots{};
  slots[0] = {Py_bf_getbuffer, reinterpret_cast<void*>(get_buffer)};
  slots[1] = {Py_bf_releasebuffer, reinterpret_cast<void*>(release_buffer)};
  TensorClass type(module, "Tensor", nb::type_slots(slots.data()), nb::is_weak_referenceable(), nb::is_final(),
                   "A handle on a buffer, seen through a dtype, a shape and strides. Indexing gives views.");
  bind_facts(type);
  bind_exports(type);
  bind_views(type);
  bind_copies(type);
  bind_ownership(type);
}

}  // namespace tensord::python
