#pragma once

#include <array>
#include <atomic>
#include <deque>
#include <map>
#include <memory>
#include <optional>
#include <unordered_map>

#include "base/kept_fd.hpp"
#include "base/mapped_file.hpp"
#include "memory/device.hpp"
#include "shared/control.hpp"
#include "wire/messages.hpp"

namespace tensord::detail {

// All of a segment, or a window of a sparse one.
struct MappedSegment {
  struct PageLock {
    ByteRange range;  // In the segment.
    std::unique_ptr<memory::PageLock> lock;
  };

  [[nodiscard]] std::byte* at(std::uint64_t offset) const { return mapping->data() + (offset - range.begin); }

  std::unique_ptr<memory::Mapping> mapping;
  ByteRange range;
  std::string shm_name;
  bool writable = false;
  bool sparse = false;
  bool is_window = false;
  memory::Device* device = nullptr;
  // For Tensor::pin(), under its lock. They go before the mapping does.
  mutable std::vector<PageLock> page_locks;
  mutable std::atomic<bool> has_page_locks = false;
};

// For a device this may wait for running kernels, so no lock may be held. Unmapping never waits.
std::shared_ptr<const MappedSegment> map_segment(const wire::Attachment& attachment, Fd descriptor,
                                                 const wire::Pool& pool, std::optional<ByteRange> window = {});

// Whether the process has a limit on its addresses, or locks all that it maps. It then maps a sparse segment only where
// it has buffers.
bool must_map_sparingly();

// What a client has mapped. A segment stays mapped after its last tensor goes, because mapping it again costs nearly
// half as much as making it. No descriptor is kept but those of control tables and DMA-BUFs.
class Mappings {
 public:
  void add(const wire::Attachment& attachment, Fd descriptor, const wire::Pool& pool);
  void add(const wire::Attachment& attachment, std::shared_ptr<const MappedSegment>&& segment);
  // Maps little more than this buffer, for about as long as the result is kept.
  std::shared_ptr<const MappedSegment> add_window(const wire::Attachment& attachment, Fd descriptor,
                                                  const wire::Pool& pool, const wire::Grant& grant);
  // Null if the buffer is not mapped.
  [[nodiscard]] std::shared_ptr<const MappedSegment> find(const wire::Grant& grant) const;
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
  // By the segment's key, and their start and end.
  std::map<std::array<std::uint64_t, 3>, std::weak_ptr<const MappedSegment>> windows_;
  std::size_t windows_when_counted_ = 0;
  std::deque<std::shared_ptr<const MappedSegment>> latest_small_windows_;
  std::size_t in_use_when_counted_ = 0;
  std::size_t descriptors_since_counted_ = 0;
  std::map<std::uint32_t, ControlTable> control_tables_;
};

}  // namespace tensord::detail
