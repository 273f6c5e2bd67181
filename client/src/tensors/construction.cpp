// Tensors that need no client, and copies.

#include "buffers/local_storage.hpp"
#include "buffers/placement.hpp"
#include "buffers/pool_storage.hpp"
#include "devices/device_copy.hpp"
#include "tensor/copy.hpp"
#include "tensors/tensor_access.hpp"

namespace tensord {

using detail::LocalStorage;
using detail::state_of;
using detail::TensorState;

namespace {

Tensor on_heap(Dims shape, DType dtype, bool zeroed) {
  Layout layout(dtype, shape);
  return detail::make_tensor({LocalStorage::on_heap(layout.nbytes(), zeroed), std::move(layout)});
}

}  // namespace

void detail::copy_elements(const TensorState& to, const TensorState& from, void* stream) {
  if (to.storage->device() != nullptr || from.storage->device() != nullptr) return copy_with_device(to, from, stream);
  const CpuAccess writing(*to.storage, true);
  const CpuAccess reading(*from.storage, false);
  const bool other_mapping_of_same_bytes = same_buffer(*to.storage, *from.storage);
  tensord::copy_elements(to.storage->data(), to.layout, (other_mapping_of_same_bytes ? to : from).storage->data(),
                         from.layout);
}

void detail::write_bytes(const StorageRef& buffer, std::string_view bytes) {
  const Tensor source = wrap(bytes.data(), {std::ssize(bytes)}, DType::uint8);
  copy_elements(bytes_in(buffer, 0, bytes.size()), state_of(source));
}

void detail::read_bytes(const StorageRef& buffer, std::uint64_t offset, std::span<std::byte> bytes) {
  const Tensor target = wrap(bytes.data(), {std::ssize(bytes)}, DType::uint8);
  copy_elements(state_of(target), bytes_in(buffer, offset, bytes.size()));
}

Tensor detail::wrap_on(memory::Device* device, void* data, Dims shape, DType dtype, WrapOptions options) {
  Layout layout = Layout::from_lowest_byte(dtype, shape, options.strides);
  if (data == nullptr && layout.elements() != 0) fail(Code::invalid_argument, "the data pointer is null");
  auto storage = LocalStorage::external(static_cast<std::byte*>(data) - layout.offset(), layout.extent().end,
                                        options.writable, std::move(options.deleter), device);
  return detail::make_tensor({std::move(storage), std::move(layout)});
}

Tensor wrap(void* data, Dims shape, DType dtype, WrapOptions options) {
  return detail::wrap_on(nullptr, data, shape, dtype, std::move(options));
}

Tensor wrap(const void* data, Dims shape, DType dtype, WrapOptions options) {
  options.writable = false;
  return wrap(const_cast<void*>(data), shape, dtype, std::move(options));
}

Tensor empty(Dims shape, DType dtype) { return on_heap(shape, dtype, false); }
Tensor zeros(Dims shape, DType dtype) { return on_heap(shape, dtype, true); }
Tensor tensor(const void* data, Dims shape, DType dtype) { return wrap(data, shape, dtype).clone(); }

Tensor Tensor::clone(const Placement& placement) const {
  detail::Storage& storage = *state_of(*this).storage;
  return copy_of(*this, detail::Home(storage), near(storage, placement));
}

Tensor Tensor::to(const Placement& placement) const {
  return satisfies(*state_of(*this).storage, placement) ? *this : clone(placement);
}

void Tensor::copy_from(const Tensor& source) const {
  const TensorState& to = detail::writable_state_of(*this);
  const TensorState& from = state_of(source);
  if (to.layout.dtype() != from.layout.dtype() || to.layout.shape() != from.layout.shape()) {
    fail(Code::invalid_argument, "cannot copy ", to_string(from.layout.dtype()), format_dims(from.layout.shape()),
         " into ", to_string(to.layout.dtype()), format_dims(to.layout.shape()),
         ": the dtype and the shape must be the same");
  }
  const detail::Control control = to.storage->control();
  detail::copy_elements(to, from);
  // The version says that the new elements are there.
  if (to.storage->device() != nullptr) wait_for_streams(*to.storage);
  control.cell->rewritten(to.layout.extent());
}

}  // namespace tensord
