#include "buffers/local_storage.hpp"

#include <cstdlib>

#include "base/sizes.hpp"
#include "tensors/tensor_access.hpp"

namespace tensord::detail {

LocalStorage::LocalStorage(std::byte* data, std::uint64_t length, bool writable)
    : Storage(data, length, Memory::mem, writable ? Access::write : Access::frozen) {}

LocalStorage::~LocalStorage() {
  if (stream_list() != nullptr) delete_stream_list();
  std::free(heap_);
  try {
    if (deleter_) deleter_();
  } catch (...) {
    // Releasing cannot fail.
  }
}

StorageRef LocalStorage::on_heap(std::uint64_t length, bool zeroed, std::weak_ptr<ClientState> origin) {
  auto* storage = new LocalStorage(nullptr, length, true);
  StorageRef ref = StorageRef::adopt(storage);
  // Aligned by hand, because only calloc can skip clearing pages that are new.
  storage->heap_ = zeroed ? std::calloc(1, length + kAlignment) : std::malloc(length + kAlignment);
  if (storage->heap_ == nullptr) fail(Code::out_of_memory, "the heap has no room for ", format_bytes(length));
  storage->data_ = reinterpret_cast<std::byte*>(round_up(reinterpret_cast<std::uintptr_t>(storage->heap_), kAlignment));
  storage->origin_ = std::move(origin);
  return ref;
}

StorageRef LocalStorage::external(std::byte* data, std::uint64_t length, bool writable, std::function<void()> deleter,
                                  memory::Device* device) {
  auto* storage = new LocalStorage(data, length, writable);
  storage->deleter_ = std::move(deleter);
  storage->device_ = device;
  return StorageRef::adopt(storage);
}

void LocalStorage::last_handle_gone() noexcept {
  // A loop and not recursion, because a chain of gradients can be long.
  Tensor next = std::move(gradient_.without_lock());
  delete this;
  while (next) {
    LocalStorage* local = as_local_storage(*state_of(next).storage);
    if (local == nullptr || local->handles() > 1) break;
    Tensor after = std::move(local->gradient_.without_lock());
    next = std::move(after);
  }
}

Tensor LocalStorage::gradient() const {
  const ForkExclusion lock;
  return gradient_(lock);
}

void LocalStorage::set_gradient(Tensor gradient) {
  // The old gradient is released after the lock, because its deleter is the user's code.
  const ForkExclusion lock;
  for (const Tensor* link = &gradient; *link;) {
    const LocalStorage* local = as_local_storage(*state_of(*link).storage);
    if (local == nullptr) break;
    if (local == this) {
      fail(Code::invalid_argument,
           "that gradient would form a cycle: it is, or has as its own gradient, a tensor of the same buffer; use a "
           "clone");
    }
    link = &local->gradient_(lock);
  }
  std::swap(gradient_(lock), gradient);
}

}  // namespace tensord::detail
