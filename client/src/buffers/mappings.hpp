#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <unordered_map>

#include "base/kept_fd.hpp"
#include "base/mapped_file.hpp"
#include "memory/device.hpp"
#include "shared/control.hpp"
#include "wire/messages.hpp"

namespace tensord::detail {

struct MappedSegment {
  std::unique_ptr<memory::Mapping> mapping;
  std::uint64_t size = 0;
  std::string shm_name;
  bool writable = false;
  memory::Device* device = nullptr;
  // Set by Tensor::pin(). It goes before the mapping does.
  mutable std::unique_ptr<memory::PageLock> page_lock;
  mutable std::atomic<bool> page_locked = false;
};

// For a device this may wait for running kernels, so no lock may be held. Unmapping never waits.
std::shared_ptr<const MappedSegment> map_segment(const wire::Attachment& attachment, Fd descriptor,
                                                 const wire::Pool& pool);

// What a client has mapped. A segment stays mapped after its last tensor goes, because mapping it again costs nearly
// half as much as making it. No descriptor is kept but those of control tables and DMA-BUFs.
class Mappings {
 public:
  void add(const wire::Attachment& attachment, Fd descriptor, const wire::Pool& pool);
  void add(const wire::Attachment& attachment, std::shared_ptr<const MappedSegment>&& segment);
  // Null if it is not mapped.
  [[nodiscard]] std::shared_ptr<const MappedSegment> find(std::uint64_t segment, bool writable) const;
  [[gnu::noinline]] void forget(std::uint64_t segment);
  void forget_unused();
  // The same, but only once there may be too many.
  void limit_unused();

  // Returns false if it needs the pool's control table for that.
  [[nodiscard]] bool map_cell(std::uint32_t pool, std::uint32_t index);
  [[nodiscard]] bool can_lock(std::uint32_t pool) const { return control_tables_.at(pool).writable; }
  // Once it is mapped.
  shared::ControlCell& cell(std::uint32_t pool, std::uint32_t index);

 private:
  // Mapped a window at a time, because mlockall() would commit all of a sparse table.
  struct ControlTable {
    KeptFd file;
    bool writable = false;
    std::map<std::uint32_t, MappedFile> windows;
  };

  std::unordered_map<std::uint64_t, std::shared_ptr<const MappedSegment>> segments_;
  std::size_t in_use_when_counted_ = 0;
  std::size_t descriptors_since_counted_ = 0;
  std::map<std::uint32_t, ControlTable> control_tables_;
};

}  // namespace tensord::detail
