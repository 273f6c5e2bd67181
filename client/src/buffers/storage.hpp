#pragma once

#include <tensord/memory.hpp>

#include <atomic>
#include <cassert>
#include <memory>
#include <optional>
#include <utility>

#include "memory/mapper.hpp"
#include "shared/control.hpp"

namespace tensord::detail {

struct StreamList;

// A buffer's version and lock, and the token to take that lock with; 0 for a user who cannot.
struct Control {
  shared::ControlCell* cell = nullptr;
  shared::LockToken token = 0;
};

// A buffer as this process has it, with the count of its handles. It is a PoolStorage or, for `mem`, a LocalStorage.
class Storage {
 public:
  Storage(const Storage&) = delete;
  Storage& operator=(const Storage&) = delete;

  [[nodiscard]] std::byte* data() const { return data_; }
  [[nodiscard]] std::uint64_t length() const { return length_; }
  [[nodiscard]] Memory memory() const { return memory_; }
  [[nodiscard]] bool in_pool() const { return memory_ != Memory::mem; }
  [[nodiscard]] bool writable() const { return access_.load(std::memory_order_acquire) == Access::write; }
  // Whether nobody can write it.
  [[nodiscard]] bool frozen() const { return access_.load(std::memory_order_acquire) == Access::frozen; }
  // The mapping, if the CPU must take turns on it with a device.
  [[nodiscard]] memory::Mapping* device_mapping() const { return device_mapping_; }

  // Null for host memory. External memory of a device has one too, although memory() is `mem`.
  [[nodiscard]] memory::Device* device() const { return device_; }
  // Whether a device's stream may have work on it. The rest of this group is for streams.cpp and for its release.
  [[nodiscard]] bool has_streams() const { return device_ != nullptr || stream_list() != nullptr; }
  [[nodiscard]] StreamList* stream_list() const { return streams_.load(std::memory_order_acquire); }
  StreamList& ensure_stream_list();
  StreamList* take_stream_list() noexcept { return streams_.exchange(nullptr); }
  void delete_stream_list() noexcept;
  // The end of what its streams have now, or null if they are idle.
  [[nodiscard]] std::unique_ptr<memory::Fence> stream_fence() const noexcept;

  Control control() {
    shared::ControlCell* cell = cell_.load(std::memory_order_acquire);
    return cell != nullptr ? Control{cell, token_.load(std::memory_order_relaxed)} : find_control();
  }

  [[nodiscard]] std::uint32_t handles() const { return handles_.load(std::memory_order_acquire); }
  void add_handle() { handles_.fetch_add(1, std::memory_order_relaxed); }
  void drop_handle() noexcept {
    // With the only handle in hand, no other thread can add one.
    if (handles() == 1) {
      handles_.store(0, std::memory_order_relaxed);
    } else if (handles_.fetch_sub(1, std::memory_order_acq_rel) != 1) {
      return;
    }
    last_handle_gone();
  }

 protected:
  enum class Access : std::uint8_t { write, read, frozen };

  Storage(std::byte* data, std::uint64_t length, Memory memory, Access access)
      : data_(data), length_(length), memory_(memory), access_(access) {}
  virtual ~Storage() = default;

  virtual void last_handle_gone() noexcept = 0;
  virtual Control find_control() = 0;
  Control remember(Control found) {
    token_.store(found.token, std::memory_order_relaxed);
    cell_.store(found.cell, std::memory_order_release);
    return found;
  }

  std::byte* data_;
  std::uint64_t length_;
  memory::Mapping* device_mapping_ = nullptr;
  memory::Device* device_ = nullptr;
  std::atomic<StreamList*> streams_ = nullptr;
  std::atomic<shared::ControlCell*> cell_ = nullptr;
  std::atomic<std::uint32_t> handles_ = 1;
  std::atomic<shared::LockToken> token_ = 0;
  Memory memory_;
  std::atomic<Access> access_;
};

// One handle on a Storage.
class StorageRef {
 public:
  StorageRef() = default;
  // Takes over a handle that is already counted.
  static StorageRef adopt(Storage* storage) {
    StorageRef ref;
    ref.storage_ = storage;
    return ref;
  }
  // The same in place, where there is none to drop.
  void adopt_into_empty(Storage* storage) {
    assert(storage_ == nullptr);
    storage_ = storage;
  }
  StorageRef(const StorageRef& other) : storage_(other.storage_) {
    if (storage_ != nullptr) storage_->add_handle();
  }
  StorageRef(StorageRef&& other) noexcept : storage_(std::exchange(other.storage_, nullptr)) {}
  StorageRef& operator=(StorageRef other) noexcept {
    std::swap(storage_, other.storage_);
    return *this;
  }
  ~StorageRef() {
    if (storage_ != nullptr) storage_->drop_handle();
  }

  explicit operator bool() const { return storage_ != nullptr; }
  [[nodiscard]] Storage* get() const { return storage_; }
  Storage* operator->() const { return storage_; }
  Storage& operator*() const { return *storage_; }

 private:
  Storage* storage_ = nullptr;
};

// Brackets a use of the bytes by the library itself.
class CpuAccess {
 public:
  CpuAccess(const Storage& storage, bool write) : mapping_(storage.device_mapping()), write_(write) {
    if (mapping_ != nullptr) mapping_->begin_access(write);
  }
  CpuAccess(const CpuAccess&) = delete;
  CpuAccess& operator=(const CpuAccess&) = delete;
  ~CpuAccess() {
    if (mapping_ != nullptr) mapping_->end_access(write_);
  }

 private:
  memory::Mapping* mapping_;
  bool write_;
};

}  // namespace tensord::detail
