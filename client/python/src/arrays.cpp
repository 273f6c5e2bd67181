// Tensors as NumPy arrays and through the buffer protocol.

#include <unordered_map>
#include <unordered_set>

#include "bindings.hpp"
#include "buffer_formats.hpp"
#include "exported_memory.hpp"
#include "tensor/dtype_table.hpp"
#include "tensors/tensor_access.hpp"

namespace tensord::python {
namespace {

// The owner of an exported array: a handle of its own, so that the array outlives the Tensor. As a buffer it is the
// bytes that the tensor spans.
class Export {
 public:
  Export(Tensor tensor, bool writable) : tensor_(std::move(tensor)), writable_(writable) {}
  Export(const Export&) = delete;
  Export& operator=(const Export&) = delete;
  ~Export();

  [[nodiscard]] const Tensor& tensor() const { return tensor_; }
  [[nodiscard]] bool writable() const { return writable_ && tensor_.writable(); }

  // From now on the array is frozen and thawed with the buffer.
  void track(nb::handle array);
  void update_array();

 private:
  Tensor tensor_;
  ExportedMemory noted_{tensor_};
  bool writable_;
  nb::object array_;  // A weak reference.
  bool frozen_by_put_ = false;
};

// By buffer. The GIL guards it, and it is never destroyed, because arrays may be until the very end.
auto& tracked = *new std::unordered_map<const detail::Storage*, std::unordered_set<Export*>>;

const detail::Storage* storage_of(const Tensor& tensor) { return detail::state_of(tensor).storage.get(); }

Export::~Export() {
  if (!array_.is_valid()) return;
  const auto exports = tracked.find(storage_of(tensor_));
  exports->second.erase(this);
  if (exports->second.empty()) tracked.erase(exports);
}

void Export::track(nb::handle array) {
  array_ = nb::weakref(array);
  tracked[storage_of(tensor_)].insert(this);
}

void Export::update_array() {
  const nb::object array = array_();
  if (array.is_none()) return;
  const nb::object flags = array.attr("flags");
  // An array that its user made read-only stays so.
  if (writable() ? !frozen_by_put_ : !nb::cast<bool>(flags.attr("writeable"))) return;
  frozen_by_put_ = !writable();
  flags.attr("writeable") = writable();
}

int export_bytes(PyObject* self, Py_buffer* view, int flags) {
  const Export& exported = *nb::inst_ptr<Export>(self);
  const detail::TensorState& state = detail::state_of(exported.tensor());
  const ByteRange extent = state.layout.extent();
  return PyBuffer_FillInfo(view, self, state.storage->data() + extent.begin, static_cast<Py_ssize_t>(extent.size()),
                           exported.writable() ? 0 : 1, flags);
}

nb::object make_export(const Tensor& tensor, bool writable) {
  prepare_torch_pickling();
  nb::object owner = nb::inst_alloc(nb::type<Export>());
  new (nb::inst_ptr<Export>(owner)) Export(tensor, writable);
  nb::inst_mark_ready(owner);
  return owner;
}

nb::handle numpy_dtype(DType dtype) {
  static std::array<nb::handle, kDTypes.size() + 1> known;
  nb::handle& found = known.at(static_cast<std::size_t>(dtype));
  if (!found.is_valid()) found = from_package("_foreign", "numpy_dtype")(to_string(dtype)).release();
  return found;
}

const char* why_no_buffer(const Tensor& tensor, int flags) {
  if (!tensor) return "the tensor is closed";
  if (detail::is_on_device(tensor)) return "the tensor is on a GPU; use to('cpu')";
  if (buffer_format(tensor.dtype()) == nullptr)
    return "the buffer protocol has no code for this dtype; use numpy(), torch() or tobytes()";
  if ((flags & PyBUF_WRITABLE) != 0 && !tensor.writable()) return "the tensor is read-only";
  return nullptr;
}

}  // namespace

nb::object to_numpy(const Tensor& tensor, bool writable) {
  // Not a static with an initialiser: importing lets another thread take the GIL, and then wait for the initialiser.
  static nb::handle ndarray;
  if (!ndarray.is_valid()) ndarray = nb::object(nb::module_::import_("numpy").attr("ndarray")).release();

  if (detail::is_on_device(tensor))
    fail(Code::unsupported, "NumPy cannot show a tensor on ", tensor.device(), "; use to('cpu').numpy(), or torch()");
  const Layout& layout = detail::state_of(tensor).layout;
  const nb::handle dtype = numpy_dtype(layout.dtype());
  const nb::object owner = make_export(tensor, writable);
  nb::object array = ndarray(to_tuple(layout.shape()), dtype, owner, layout.offset() - layout.extent().begin,
                             layout.contiguous() ? nb::none() : nb::object(to_tuple(layout.strides())));
  Export& exported = *nb::inst_ptr<Export>(owner);
  if (exported.writable() && exported.tensor().memory() != Memory::mem) exported.track(array);
  return array;
}

int export_buffer(const Tensor& tensor, Py_buffer* view, int flags) noexcept {
  view->obj = nullptr;
  const auto refuse = [](const char* reason) {
    PyErr_SetString(PyExc_BufferError, reason);
    return -1;
  };
  if (const char* reason = why_no_buffer(tensor, flags)) return refuse(reason);

  nb::object owner = make_export(tensor, true);
  const Tensor& kept = nb::inst_ptr<Export>(owner)->tensor();
  *view = {.buf = const_cast<void*>(kept.raw_data()),
           .len = static_cast<Py_ssize_t>(kept.nbytes()),
           .itemsize = bits_of(kept.dtype()) / 8,
           .readonly = kept.writable() ? 0 : 1,
           .ndim = static_cast<int>(kept.shape().size()),
           .format = (flags & PyBUF_FORMAT) != 0 ? const_cast<char*>(buffer_format(kept.dtype())) : nullptr,
           .shape = const_cast<Py_ssize_t*>(kept.shape().data()),
           .strides = const_cast<Py_ssize_t*>(kept.strides().data())};

  const auto asks = [flags](int feature) { return (flags & feature) == feature; };
  const char order = !asks(PyBUF_STRIDES) || asks(PyBUF_C_CONTIGUOUS) ? 'C'
                     : asks(PyBUF_F_CONTIGUOUS)                       ? 'F'
                     : asks(PyBUF_ANY_CONTIGUOUS)                     ? 'A'
                                                                      : '\0';
  if (order != '\0' && PyBuffer_IsContiguous(view, order) == 0)
    return refuse("the tensor is not contiguous; clone() it");
  if (!asks(PyBUF_STRIDES)) view->strides = nullptr;
  if (!asks(PyBUF_ND)) {
    view->shape = nullptr;
    view->ndim = 1;
  }
  view->obj = owner.release().ptr();
  return 0;
}

Tensor exporter_of(nb::handle object) {
  constexpr int kLongestChain = 8;
  auto link = nb::borrow(object);
  for (int step = 0; step < kLongestChain && !link.is_none(); ++step) {
    if (nb::isinstance<Export>(link)) {
      // A read guard's array is read-only without its tensor being so. Putting it must not freeze that.
      const Export& exported = *nb::inst_ptr<Export>(link);
      return exported.writable() == exported.tensor().writable() ? exported.tensor() : Tensor();
    }
    link = nb::getattr(link, PyMemoryView_Check(link.ptr()) ? "obj" : "base", nb::none());
  }
  return {};
}

bool has_arrays() { return !tracked.empty(); }

void update_arrays(const Value& value) {
  if (!has_arrays()) return;
  // Owned, because setting a flag can run the garbage collector.
  std::vector<nb::object> owners;
  std::unordered_set<const detail::Storage*> seen;
  const auto collect = [&](const Tensor& tensor) {
    const auto exports = tensor ? tracked.find(storage_of(tensor)) : tracked.end();
    if (exports == tracked.end() || !seen.insert(exports->first).second) return;
    for (Export* exported : exports->second) owners.push_back(nb::find(*exported));
  };
  if (value.is_bundle()) {
    for (const Bundle::Entry& entry : value.bundle()) collect(entry.second);
  } else {
    collect(detail::TensorAccess::tensor_of(value));
  }
  for (const nb::object& owner : owners) nb::inst_ptr<Export>(owner)->update_array();
}

void bind_arrays(nb::module_& module) {
  static constinit std::array<PyType_Slot, 2> slots{};
  slots[0] = {Py_bf_getbuffer, reinterpret_cast<void*>(export_bytes)};
  const nb::class_<Export> type(module, "_Export", nb::type_slots(slots.data()));
}

}  // namespace tensord::python
