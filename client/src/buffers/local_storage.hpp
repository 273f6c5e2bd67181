#pragma once

#include <tensord/tensor.hpp>

#include "buffers/storage.hpp"
#include "threads/fork_exclusion.hpp"
#include "threads/locks.hpp"

namespace tensord::detail {

class ClientState;

// Memory that no daemon knows of: the process's heap, or someone else's.
class LocalStorage final : public Storage {
 public:
  // `origin` is the client through which it reaches a pool, if it ever needs one.
  static StorageRef on_heap(std::uint64_t length, bool zeroed, std::weak_ptr<ClientState> origin = {});
  static StorageRef external(std::byte* data, std::uint64_t length, bool writable, std::function<void()> deleter,
                             memory::Device* device = nullptr);

  [[nodiscard]] bool is_external() const { return heap_ == nullptr; }
  [[nodiscard]] const std::weak_ptr<ClientState>& origin() const { return origin_; }

  [[nodiscard]] Tensor gradient() const;
  // Throws if the tensors would then hold each other.
  void set_gradient(Tensor gradient);

 private:
  LocalStorage(std::byte* data, std::uint64_t length, bool writable);
  ~LocalStorage() override;

  void last_handle_gone() noexcept override;
  Control find_control() override { return remember({&own_cell_, 1}); }

  shared::ControlCell own_cell_;
  void* heap_ = nullptr;
  std::function<void()> deleter_;
  std::weak_ptr<ClientState> origin_;
  Guarded<Tensor, ForkExclusion> gradient_;
};

inline LocalStorage* as_local_storage(Storage& storage) {
  return storage.in_pool() ? nullptr : static_cast<LocalStorage*>(&storage);
}

}  // namespace tensord::detail
