// DLPack's Python protocol, in its versioned and its legacy form.

#include "base/fail.hpp"
#include "bindings.hpp"
#include "devices/streams.hpp"
#include "exported_memory.hpp"
#include "tensors/dlpack_abi.hpp"
#include "tensors/private_view.hpp"
#include "tensors/tensor_access.hpp"

namespace tensord::python {
namespace {

// DLManagedTensor, from before version 1.0.
struct LegacyTensor {
  DLTensor dl_tensor;
  void* manager_ctx;
  void (*deleter)(LegacyTensor* self);
};

template <class Managed>
constexpr const char* kName = std::is_same_v<Managed, LegacyTensor> ? "dltensor" : "dltensor_versioned";

// The versioned form of the same tensor, which takes it over.
std::unique_ptr<DLManagedTensorVersioned> with_version(LegacyTensor* legacy) {
  auto versioned = std::make_unique<DLManagedTensorVersioned>();
  versioned->version = dlpack::kVersion;
  versioned->dl_tensor = legacy->dl_tensor;
  versioned->manager_ctx = legacy;
  versioned->deleter = [](DLManagedTensorVersioned* self) {
    const std::unique_ptr<DLManagedTensorVersioned> owned(self);
    auto* inner = static_cast<LegacyTensor*>(self->manager_ctx);
    if (inner->deleter != nullptr) inner->deleter(inner);
  };
  return versioned;
}

// What a capsule's consumer keeps alive, in either form.
class Handover {
 public:
  Handover(const Tensor& tensor, std::uint64_t flags, std::shared_ptr<const void> token)
      : token_(std::move(token)), described_(tensor.to_dlpack()), noted_(tensor) {
    const auto end = [](auto* self) { delete static_cast<Handover*>(self->manager_ctx); };
    legacy = {described_->dl_tensor, this, end};
    versioned = {described_->version, this, end, described_->flags | flags, described_->dl_tensor};
  }

  LegacyTensor legacy{};
  DLManagedTensorVersioned versioned{};

 private:
  struct Release {
    void operator()(DLManagedTensorVersioned* managed) const { managed->deleter(managed); }
  };

  std::shared_ptr<const void> token_;
  std::unique_ptr<DLManagedTensorVersioned, Release> described_;
  ExportedMemory noted_;
};

template <class Managed>
nb::object capsule_of(Managed* managed) {
  // A consumer renames the capsule when it takes the tensor over.
  PyObject* capsule = PyCapsule_New(managed, kName<Managed>, [](PyObject* self) {
    if (PyCapsule_IsValid(self, kName<Managed>) == 0) return;
    auto* unused = static_cast<Managed*>(PyCapsule_GetPointer(self, kName<Managed>));
    unused->deleter(unused);
  });
  if (capsule != nullptr) return nb::steal(capsule);
  managed->deleter(managed);
  throw nb::python_error();
}

}  // namespace

nb::object to_capsule(const Tensor& tensor, bool versioned, std::uint64_t flags, std::shared_ptr<const void> token) {
  prepare_torch_pickling();
  auto* handover = new Handover(tensor, flags, std::move(token));
  return versioned ? capsule_of(&handover->versioned) : capsule_of(&handover->legacy);
}

Tensor in_pairs(const Tensor& tensor) {
  if (tensor.dtype() != DType::float4_e2m1fn || tensor.shape().empty()) return tensor;
  std::vector<std::int64_t> shape = tensor.shape().to_vector();
  if (shape.back() % 2 != 0) return tensor;
  shape.back() /= 2;
  return detail::view_of(detail::state_of(tensor), Layout(DType::float4_e2m1fn_x2, shape, {}, tensor.offset()));
}

nb::object export_dlpack(const Tensor& whole, nb::handle stream, nb::handle max_version, nb::handle device,
                         nb::handle copy) {
  const Tensor tensor = in_pairs(whole);
  const DLDevice own = dlpack::device_of(tensor);
  const bool stays = device.is_none() || device.equal(nb::make_tuple(own.device_type, own.device_id));
  if (!stays && !device.equal(nb::make_tuple(dlpack::kCpu, 0)))
    throw nb::buffer_error(
        cat("the tensor is on ", tensor.device(), ", and is exported only there or to the CPU").c_str());
  const bool on_device = stays && own.device_type != dlpack::kCpu;
  const bool ordered = stream.is_none() || !stream.equal(nb::int_(-1));
  if (!on_device && !stream.is_none() && ordered) throw nb::buffer_error("host memory takes no stream");
  if (stream.equal(nb::int_(0))) throw nb::buffer_error("DLPack has no stream 0; the default stream is 1");
  const bool versioned = !max_version.is_none() && nb::cast<int>(max_version[0]) >= 1;
  const bool must_copy = !copy.is_none() && nb::cast<bool>(nb::bool_(copy));
  const bool may_copy = copy.is_none();
  if (!stays && !may_copy && !must_copy) throw nb::buffer_error("a GPU tensor reaches the CPU only as a copy");
  try {
    if (on_device) {
      const Tensor exported = without_gil([&, source = tensor, consumer = ordered ? stream_argument(stream) : nullptr] {
        Tensor result = must_copy ? source.clone() : source;
        detail::Storage& storage = *detail::state_of(result).storage;
        // The protocol passes a bare handle, which its owner may destroy as soon as this returns. Up to 2 they are
        // those of the default streams.
        if (ordered)
          (reinterpret_cast<std::uintptr_t>(consumer) > 2 ? detail::visit_on : detail::use_on)(storage, consumer);
        detail::mark_exported(storage);
        return result;
      });
      return to_capsule(exported, versioned, must_copy ? dlpack::kCopied : 0);
    }
    if (must_copy || !stays) {
      const Tensor copied = without_gil([source = tensor] { return source.clone({.memory = Memory::mem}); });
      return to_capsule(copied, versioned, dlpack::kCopied);
    }
    if (tensor.writable()) return to_capsule(tensor, versioned, 0);
    // A legacy capsule cannot say that it is read-only, and torch and CuPy ignore a versioned one that does.
    const Tensor safe = without_gil([source = tensor, may_copy] {
      return detail::private_views({&source, 1}, may_copy).front();
    });
    return to_capsule(safe, versioned, dlpack::kReadOnly);
  } catch (const Error& error) {
    if (error.code() != Code::unsupported) throw;
    throw nb::buffer_error(error.what());
  }
}

Tensor from_capsule(nb::handle capsule) {
  PyObject* object = capsule.ptr();
  if (PyCapsule_IsValid(object, kName<DLManagedTensorVersioned>) != 0) {
    Tensor tensor = from_dlpack(
        static_cast<DLManagedTensorVersioned*>(PyCapsule_GetPointer(object, kName<DLManagedTensorVersioned>)));
    PyCapsule_SetName(object, "used_dltensor_versioned");
    return tensor;
  }
  if (PyCapsule_IsValid(object, kName<LegacyTensor>) == 0)
    fail(Code::invalid_argument, "the capsule is not DLPack's, or has been used");
  auto managed = with_version(static_cast<LegacyTensor*>(PyCapsule_GetPointer(object, kName<LegacyTensor>)));
  Tensor tensor = from_dlpack(managed.get());
  static_cast<void>(managed.release());
  PyCapsule_SetName(object, "used_dltensor");
  return tensor;
}

}  // namespace tensord::python
