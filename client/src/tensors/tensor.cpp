// A tensor's handle, its facts and its views.

#include "buffers/local_storage.hpp"
#include "devices/device_choice.hpp"
#include "session/session.hpp"
#include "tensor/views.hpp"
#include "tensors/tensor_access.hpp"

namespace tensord {

using detail::state_of;
using detail::TensorAccess;
using detail::TensorState;

namespace {

const detail::PoolStorage* pool_storage_of(const Tensor& tensor) { return as_pool_storage(*state_of(tensor).storage); }

}  // namespace

Tensor::Tensor() noexcept { new (state_) TensorState; }
Tensor::Tensor(const Tensor& other) { new (state_) TensorState(TensorAccess::raw(other)); }
Tensor::Tensor(Tensor&& other) noexcept { new (state_) TensorState(std::move(TensorAccess::raw(other))); }
Tensor::~Tensor() { TensorAccess::raw(*this).~TensorState(); }

// The other handle is taken first, because this one may be all that keeps it alive.
Tensor& Tensor::operator=(const Tensor& other) {
  if (this != &other) *this = Tensor(other);
  return *this;
}

Tensor& Tensor::operator=(Tensor&& other) noexcept {
  const detail::StorageRef previous =
      this != &other ? std::move(TensorAccess::raw(*this).storage) : detail::StorageRef();
  TensorAccess::raw(*this) = std::move(TensorAccess::raw(other));
  return *this;
}

Tensor::operator bool() const noexcept { return static_cast<bool>(TensorAccess::raw(*this).storage); }
void Tensor::close() noexcept { TensorAccess::raw(*this).storage = {}; }

DType Tensor::dtype() const { return state_of(*this).layout.dtype(); }
Dims Tensor::shape() const { return state_of(*this).layout.shape(); }
Dims Tensor::strides() const { return state_of(*this).layout.strides(); }
std::uint64_t Tensor::offset() const { return state_of(*this).layout.offset(); }
std::uint64_t Tensor::size() const { return state_of(*this).layout.elements(); }
std::uint64_t Tensor::nbytes() const { return state_of(*this).layout.nbytes(); }
bool Tensor::is_contiguous() const { return state_of(*this).layout.contiguous(); }
bool Tensor::writable() const { return state_of(*this).storage->writable(); }
std::string Tensor::device() const { return device_of(*state_of(*this).storage); }

Memory Tensor::memory() const {
  const detail::Storage& storage = *state_of(*this).storage;
  return storage.device() != nullptr ? storage.device()->kind().memory() : storage.memory();
}

bool Tensor::is_external() const {
  const detail::LocalStorage* local = as_local_storage(*state_of(*this).storage);
  return local != nullptr && local->is_external();
}

std::string Tensor::pool() const {
  const detail::PoolStorage* storage = pool_storage_of(*this);
  return storage != nullptr ? storage->session().pools()[storage->pool()].name : "";
}

std::string Tensor::shm_name() const {
  const detail::PoolStorage* storage = pool_storage_of(*this);
  return storage != nullptr ? storage->shm_name() : "";
}

std::uint64_t Tensor::shm_offset() const {
  const detail::PoolStorage* storage = pool_storage_of(*this);
  return storage != nullptr && !storage->shm_name().empty() ? storage->offset_in_segment() + offset() : 0;
}

const void* Tensor::raw_data() const { return state_of(*this).first_element(); }
void* Tensor::mutable_raw_data() const { return detail::writable_state_of(*this).first_element(); }

void Tensor::require(DType dtype, bool contiguous) const {
  const Layout& layout = state_of(*this).layout;
  detail::require_dtype(layout.dtype(), dtype, raw_data());
  if (contiguous && !layout.contiguous()) {
    fail(Code::invalid_argument, "the tensor is not contiguous; clone() it, or use data() with strides()");
  }
  if (contiguous && detail::is_on_device(*this)) {
    fail(Code::invalid_argument, "the CPU cannot read a tensor on ", device(),
         "; use to({.device = \"cpu\"}), or data() for a kernel");
  }
}

Tensor Tensor::view(Dims shape) const {
  const TensorState& state = state_of(*this);
  return view_of(state, reshape(state.layout, shape));
}

Tensor Tensor::slice(std::int64_t axis, std::optional<std::int64_t> start, std::optional<std::int64_t> stop,
                     std::int64_t step) const {
  const TensorState& state = state_of(*this);
  return view_of(state, tensord::slice(state.layout, axis, start, stop, step));
}

Tensor Tensor::select(std::int64_t axis, std::int64_t index) const {
  const TensorState& state = state_of(*this);
  return view_of(state, tensord::select(state.layout, axis, index));
}

Tensor Tensor::permute(Dims axes) const {
  const TensorState& state = state_of(*this);
  return view_of(state, tensord::permute(state.layout, axes));
}

Tensor Tensor::as_strided(Dims shape, Dims strides, std::int64_t offset) const {
  const TensorState& state = state_of(*this);
  // It wraps round to a huge number if it is negative, and that is refused below.
  const std::uint64_t start = state.layout.offset() + offset;
  if (start > state.storage->length()) fail(Code::invalid_argument, "the offset ", offset, " is outside the buffer");
  Layout layout(state.layout.dtype(), shape, strides, start);
  layout.require_within(state.storage->length());
  return view_of(state, std::move(layout));
}

void detail::require_dtype(DType actual, DType asked, const void* data) {
  if (actual != asked)
    fail(Code::invalid_argument, "the tensor's dtype is ", to_string(actual), ", not ", to_string(asked));
  const unsigned alignment = bits_of(actual) / (actual == DType::complex64 || actual == DType::complex128 ? 16 : 8);
  if (alignment > 1 && (reinterpret_cast<std::uintptr_t>(data) & (alignment - 1)) != 0) {
    fail(Code::invalid_argument, "the tensor's elements are not aligned; clone() it, or use raw_data()");
  }
}

}  // namespace tensord
