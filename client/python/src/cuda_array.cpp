// __cuda_array_interface__, version 3.

#include "bindings.hpp"
#include "devices/streams.hpp"
#include "tensors/tensor_access.hpp"

namespace tensord::python {

nb::dict cuda_array_interface(const Tensor& tensor) {
  // Libraries probe for it with hasattr(), and go on to DLPack.
  if (!tensor || tensor.memory() != Memory::cuda) throw nb::attribute_error("the tensor is not on a GPU");
  if (tensor.dtype() > DType::complex128 || tensor.dtype() == DType::bfloat16 || tensor.dtype() == DType::complex32)
    throw nb::attribute_error("__cuda_array_interface__ cannot name this dtype; use DLPack");

  nb::dict interface;
  interface["version"] = 3;
  interface["shape"] = to_tuple(tensor.shape());
  interface["strides"] = tensor.is_contiguous() ? nb::none() : nb::object(to_tuple(tensor.strides()));
  interface["typestr"] = from_package("_foreign", "numpy_dtype")(to_string(tensor.dtype())).attr("str");
  interface["data"] =
      nb::make_tuple(tensor.size() == 0 ? 0 : reinterpret_cast<std::uintptr_t>(tensor.raw_data()), !tensor.writable());
  // One stream must stand for all of the tensor's, and the default one is 1 here.
  const detail::Stream stream = own_stream(*detail::state_of(tensor).storage);
  tensor.use_on(stream);
  mark_exported(*detail::state_of(tensor).storage);
  interface["stream"] = stream != nullptr ? reinterpret_cast<std::uintptr_t>(stream) : 1;
  return interface;
}

}  // namespace tensord::python
