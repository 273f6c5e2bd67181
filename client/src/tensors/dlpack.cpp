#include <algorithm>

#include "memory/mappers.hpp"
#include "tensor/dtype_table.hpp"
#include "tensors/dlpack_abi.hpp"
#include "tensors/tensor_access.hpp"

namespace tensord {
namespace {

DLDataType to_dlpack_type(DType dtype) {
  // In the order of DType's numbers.
  constexpr std::array<std::uint8_t, kDTypes.size()> kCodes{6, 1, 1, 1, 1,  0,  0,  0,  0,  2,  4,  2,  2,  5, 5,
                                                            5, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16, 17, 17, 0, 1};
  const std::uint8_t lanes = dtype == DType::float4_e2m1fn_x2 ? 2 : 1;
  return {kCodes.at(static_cast<std::size_t>(dtype) - 1), static_cast<std::uint8_t>(bits_of(dtype) / lanes), lanes};
}

DType from_dlpack_type(DLDataType type) {
  for (std::size_t number = 1; number <= kDTypes.size(); ++number) {
    const DLDataType known = to_dlpack_type(dtype_from_number(number));
    if (known.code == type.code && known.bits == type.bits && known.lanes == type.lanes)
      return dtype_from_number(number);
  }
  fail(Code::unsupported, "the DLPack type with code ", type.code, ", ", type.bits, " bits and ", type.lanes,
       " lanes has no dtype here");
}

// In elements.
std::vector<std::int64_t> dense_strides(Dims shape) { return Layout(DType::uint8, shape).strides().to_vector(); }

std::vector<std::int64_t> byte_strides(const DLTensor& tensor, DType dtype, Dims shape) {
  if (tensor.strides == nullptr) return {};
  std::vector<std::int64_t> strides(tensor.strides, tensor.strides + shape.size());
  if (bits_of(dtype) < 8) {
    if (Layout::from_lowest_byte(DType::uint8, shape, strides).contiguous()) return {};
    fail(Code::unsupported, to_string(dtype), " is packed, so its tensors must be contiguous");
  }
  for (std::int64_t& stride : strides) {
    if (__builtin_mul_overflow(stride, bits_of(dtype) / 8, &stride))
      fail(Code::invalid_argument, "the DLPack strides overflow");
  }
  return strides;
}

// Null for host memory, and for devices that the library does not know.
const memory::DeviceMapper* kind_with_dlpack_type(std::int32_t type) {
  for (const memory::DeviceMapper* kind : memory::device_kinds()) {
    if (kind->takes_dlpack_type(type)) return kind;
  }
  return nullptr;
}

struct Export {
  DLManagedTensorVersioned managed{};
  Tensor tensor;
  std::vector<std::int64_t> strides;
};

}  // namespace

// Page-locked memory is the CPU's too: torch and JAX refuse the type for it.
DLDevice dlpack::device_of(const Tensor& tensor) {
  const memory::Device* device = detail::state_of(tensor).storage->device();
  return device != nullptr ? DLDevice{device->kind().dlpack_type(), device->info().ordinal} : DLDevice{kCpu, 0};
}

DLManagedTensorVersioned* Tensor::to_dlpack() const {
  const Layout& layout = detail::state_of(*this).layout;
  auto exported = std::make_unique<Export>();
  exported->tensor = *this;
  exported->strides = layout.packed() ? dense_strides(layout.shape()) : layout.strides().to_vector();
  for (std::size_t axis = 0; axis < layout.strides().size(); ++axis) {
    if (layout.shape()[axis] > 1 && exported->strides[axis] % layout.item_size() != 0) {
      fail(Code::unsupported, "DLPack cannot describe strides ", format_dims(layout.strides()),
           " that are not whole elements; clone() the tensor");
    }
    exported->strides[axis] /= layout.item_size();
  }
  // Some consumers ignore byte_offset, so the pointer is to the first element.
  exported->managed = {
      .version = dlpack::kVersion,
      .manager_ctx = exported.get(),
      .deleter = [](DLManagedTensorVersioned* self) { delete static_cast<Export*>(self->manager_ctx); },
      .flags = writable() ? 0 : dlpack::kReadOnly,
      .dl_tensor = {.data = layout.elements() == 0 ? nullptr : const_cast<void*>(raw_data()),
                    .device = dlpack::device_of(*this),
                    .ndim = static_cast<std::int32_t>(layout.rank()),
                    .dtype = to_dlpack_type(layout.dtype()),
                    .shape = const_cast<std::int64_t*>(exported->tensor.shape().data()),
                    .strides = exported->strides.data()}};
  return &exported.release()->managed;
}

Tensor from_dlpack(DLManagedTensorVersioned* managed) {
  if (managed == nullptr) fail(Code::invalid_argument, "the DLPack tensor is null");
  if (managed->version.major != dlpack::kVersion.major) {
    fail(Code::unsupported, "DLPack version ", managed->version.major, " is not supported; version 1 is");
  }
  const DLTensor& tensor = managed->dl_tensor;
  const memory::DeviceMapper* kind = kind_with_dlpack_type(tensor.device.device_type);
  if (kind == nullptr && tensor.device.device_type != dlpack::kCpu && tensor.device.device_type != dlpack::kCudaHost) {
    fail(Code::unsupported, "the DLPack tensor is on device type ", tensor.device.device_type,
         "; move it to the CPU or a CUDA device first");
  }
  if (tensor.ndim < 0 || std::cmp_greater(tensor.ndim, kMaxRank) || (tensor.ndim > 0 && tensor.shape == nullptr)) {
    fail(Code::invalid_argument, "the DLPack tensor must have a shape of 0 to ", kMaxRank, " dimensions");
  }
  const DType dtype = from_dlpack_type(tensor.dtype);
  if (bits_of(dtype) < 8 && (managed->flags & dlpack::kSubBytePadded) != 0) {
    fail(Code::unsupported, to_string(dtype), " must be packed, not padded to bytes");
  }
  const Dims shape(tensor.shape, tensor.ndim);
  void* data = tensor.data == nullptr ? nullptr : static_cast<std::byte*>(tensor.data) + tensor.byte_offset;
  memory::Device* device = kind != nullptr ? &kind->open(kind->find(tensor.device.device_id)) : nullptr;
  return detail::wrap_on(device, data, shape, dtype,
                         {.strides = byte_strides(tensor, dtype, shape),
                          .writable = (managed->flags & dlpack::kReadOnly) == 0,
                          .deleter = [managed] {
                            if (managed->deleter != nullptr) managed->deleter(managed);
                          }});
}

}  // namespace tensord
