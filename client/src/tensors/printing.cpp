#include <ostream>

#include "tensor/print.hpp"
#include "tensors/tensor_access.hpp"

namespace tensord {
namespace {

std::string elements_of(const detail::TensorState& state) {
  if (state.storage->device() == nullptr) {
    const detail::CpuAccess access(*state.storage, false);
    return format_elements(state.storage->data(), state.layout);
  }
  try {
    return format_elements(
        [&](std::uint64_t offset, std::span<std::byte> bytes) { read_bytes(state.storage, offset, bytes); },
        state.layout);
  } catch (const Error&) {
    // After a fork, a fault or during a graph's capture, the rest is still worth printing.
    return "<unreadable>";
  }
}

}  // namespace

std::string to_string(const Tensor& tensor) {
  if (!tensor) return "Tensor(closed)";
  const detail::TensorState& state = detail::state_of(tensor);
  return cat("Tensor(", elements_of(state), ", shape=", format_dims(tensor.shape()),
             ", dtype=", to_string(tensor.dtype()), ", memory=", to_string(tensor.memory()),
             tensor.is_external() ? ", external" : "", tensor.writable() ? "" : ", read-only", ")");
}

std::ostream& operator<<(std::ostream& stream, const Tensor& tensor) { return stream << to_string(tensor); }

}  // namespace tensord
