#pragma once

#include <tensord/value.hpp>

#include <new>

#include "base/fail.hpp"
#include "buffers/storage.hpp"
#include "tensor/image_layout.hpp"

namespace tensord::detail {

// What lies in a Tensor.
struct TensorState {
  StorageRef storage;
  Layout layout;
  // Which of the buffer's base tensors it is, or is a view of. Each base has its own gradient.
  std::uint32_t base = 0;
  bool is_view = false;
  ImageLayout image{};

  [[nodiscard]] std::byte* first_element() const { return storage->data() + layout.offset(); }
};

struct TensorAccess {
  static_assert(sizeof(TensorState) <= sizeof(Tensor) && alignof(TensorState) <= alignof(Tensor));

  static TensorState& raw(Tensor& tensor) { return *std::launder(reinterpret_cast<TensorState*>(tensor.state_)); }
  static const TensorState& raw(const Tensor& tensor) { return raw(const_cast<Tensor&>(tensor)); }

  static void annotate(Value& value, Meta meta, std::uint64_t revision) {
    value.meta_ = std::move(meta);
    value.revision_ = revision;
  }
  // Checks nothing.
  static Bundle bundle_of_distinct(std::vector<Bundle::Entry> entries);
  // The tensor of a value that is not a bundle, without another handle.
  static const Tensor& tensor_of(const Value& value) { return value.tensor_; }
  static Tensor& tensor_of(Value& value) { return value.tensor_; }
};

// Throws for an empty handle.
inline const TensorState& state_of(const Tensor& tensor) {
  const TensorState& state = TensorAccess::raw(tensor);
  if (!state.storage) fail(Code::closed, "the tensor is closed or empty");
  return state;
}

// Whether its bytes lie where the CPU cannot address them.
inline bool is_on_device(const Tensor& tensor) { return state_of(tensor).storage->device() != nullptr; }

inline const TensorState& writable_state_of(const Tensor& tensor) {
  const TensorState& state = state_of(tensor);
  if (!state.storage->writable()) {
    fail(Code::permission_denied,
         "the tensor is read-only; use clone() or make_mut(), or reclaim() one that you have put");
  }
  return state;
}

inline Tensor make_tensor(TensorState state) {
  Tensor tensor;
  TensorAccess::raw(tensor) = std::move(state);
  return tensor;
}

inline Tensor view_of(const TensorState& base, Layout layout) {
  const bool is_view = base.is_view || layout != base.layout;
  return make_tensor({base.storage, std::move(layout), base.base, is_view});
}

// The same bytes as another dtype of the same width.
inline Tensor reinterpreted(const Tensor& tensor, DType dtype) {
  const TensorState& state = state_of(tensor);
  Layout layout(dtype, state.layout.shape(), state.layout.strides(), state.layout.offset());
  layout.require_within(state.storage->length());
  return make_tensor({state.storage, std::move(layout), state.base, state.is_view});
}

// Throws unless `data` can be read as elements of the dtype that is asked for.
void require_dtype(DType actual, DType asked, const void* data);

// Copies the elements of one tensor into another of the same dtype and shape. See copy_with_device() for the stream.
void copy_elements(const TensorState& to, const TensorState& from, void* stream = nullptr);

// A range of a buffer as uint8.
inline TensorState bytes_in(StorageRef buffer, std::uint64_t offset, std::uint64_t size) {
  return {std::move(buffer), Layout(DType::uint8, {static_cast<std::int64_t>(size)}, {}, offset)};
}

// Between the start of a buffer of any kind and the process's own memory.
void write_bytes(const StorageRef& buffer, std::string_view bytes);
void read_bytes(const StorageRef& buffer, std::uint64_t offset, std::span<std::byte> bytes);

// wrap(), for memory on a device if there is one.
Tensor wrap_on(memory::Device* device, void* data, Dims shape, DType dtype, WrapOptions options);

}  // namespace tensord::detail
