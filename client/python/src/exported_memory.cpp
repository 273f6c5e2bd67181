#include "exported_memory.hpp"

#include "bindings.hpp"
#include "tensors/tensor_access.hpp"

namespace tensord::python {

// The GIL cannot guard it, because DLPack's deleters run without that. Exports may outlive static objects.
ExportedMemory::ByAddress& ExportedMemory::all(const detail::ForkExclusion& /*lock*/) {
  static auto& by_address = *new ByAddress;
  return by_address;
}

ExportedMemory::ExportedMemory(const Tensor& tensor) {
  detail::Storage& storage = *detail::state_of(tensor).storage;
  if (!storage.writable() || !storage.in_pool() || storage.device() != nullptr) return;
  const detail::ForkExclusion lock;
  entry_ = all(lock).emplace(reinterpret_cast<std::uintptr_t>(storage.data()), &storage);
}

ExportedMemory::~ExportedMemory() {
  if (!entry_) return;
  const detail::ForkExclusion lock;
  all(lock).erase(*entry_);
}

Tensor ExportedMemory::at(std::uintptr_t address, std::uint64_t length) {
  const detail::ForkExclusion lock;
  const auto after = all(lock).upper_bound(address);
  if (after == all(lock).begin()) return {};
  const auto [start, storage] = *std::prev(after);
  const std::uint64_t offset = address - start;
  if (length == 0 || offset > storage->length() || length > storage->length() - offset) return {};
  storage->add_handle();
  return detail::make_tensor(detail::bytes_in(detail::StorageRef::adopt(storage), offset, length));
}

void prepare_torch_pickling() noexcept {
  static bool prepared = false;
  if (prepared) return;
  // The last finalizers run without it.
  PyObject* modules = PySys_GetObject("modules");
  if (modules == nullptr || PyDict_GetItemString(modules, "torch") == nullptr) return;
  try {
    prepared = from_package("_torch_pickling", "register")().is(Py_True);
  } catch (nb::python_error& error) {
    error.discard_as_unraisable("tensord's reducers for torch");
  }
}

}  // namespace tensord::python
