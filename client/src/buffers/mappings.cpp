#include "buffers/mappings.hpp"

#include <sys/mman.h>
#include <sys/resource.h>

#include "base/sizes.hpp"
#include "buffers/unmapper.hpp"
#include "memory/mappers.hpp"

namespace tensord::detail {
namespace {

// Well below vm.max_map_count.
constexpr std::size_t kMostUnused = 4096;
// Well below the usual ulimit -n: some kinds of mapping keep their descriptor.
constexpr std::size_t kMostUnusedDescriptors = 128;
constexpr std::uint64_t kWindowBytes = 256 * kKiB;
constexpr std::uint32_t kWindowCells = kWindowBytes / sizeof(shared::ControlCell);

std::uint64_t key_of(std::uint64_t segment, bool writable) { return segment << 1 | (writable ? 1 : 0); }

// Small buffers share windows, or many of them would take more mappings than a process may have.
constexpr std::uint64_t kSmallWindow = 2 * kMiB;
constexpr std::size_t kSmallWindowsKept = 8;

ByteRange window_of(const wire::Grant& grant) {
  const std::uint64_t step = grant.size <= kSmallWindow / 2 ? kSmallWindow : page_size();
  return {round_down(grant.offset, step), round_up(grant.offset + grant.size, step)};
}

void unmap(const MappedSegment* segment) {
  std::unique_ptr<const MappedSegment> owned(segment);
  if (segment->device != nullptr || segment->has_page_locks) destroy_in_background(std::move(owned));
}

}  // namespace

std::shared_ptr<const MappedSegment> map_segment(const wire::Attachment& attachment, Fd descriptor,
                                                 const wire::Pool& pool, std::optional<ByteRange> window) {
  const memory::Mapper& mapper = memory::mapper_for(static_cast<Memory>(pool.memory));
  const ByteRange range =
      window ? ByteRange{window->begin, std::min(window->end, attachment.size)} : ByteRange{0, attachment.size};
  auto mapping = mapper.map(std::move(descriptor), {range.size(), attachment.writable, pool.device, range.begin});
  memory::Device* device = mapping->device();
  return {new MappedSegment{std::move(mapping), range, attachment.shm_name, attachment.writable, attachment.sparse,
                            window.has_value(), device},
          unmap};
}

bool must_map_sparingly() {
  if (rlimit addresses{}; ::getrlimit(RLIMIT_AS, &addresses) == 0 && addresses.rlim_cur != RLIM_INFINITY) return true;
  // Only after mlockall(MCL_FUTURE) is a new page there before it is touched.
  const MappedFile page = MappedFile::zeros(page_size());
  unsigned char is_there = 0;
  return ::mincore(page.data(), page.size(), &is_there) == 0 && (is_there & 1) != 0;
}

void Mappings::add(const wire::Attachment& attachment, Fd descriptor, const wire::Pool& pool) {
  if (attachment.segment == 0) {
    ControlTable& table =
        control_tables_.try_emplace(attachment.pool, ControlTable{.writable = attachment.writable}).first->second;
    if (table.file.get() < 0) table.file = KeptFd(std::move(descriptor));
    return;
  }
  if (segments_.contains(key_of(attachment.segment, attachment.writable))) return;
  if (memory::mapper_for(static_cast<Memory>(pool.memory)).keeps_descriptors()) ++descriptors_since_counted_;
  add(attachment, map_segment(attachment, std::move(descriptor), pool));
}

void Mappings::add(const wire::Attachment& attachment, std::shared_ptr<const MappedSegment>&& segment) {
  segments_.try_emplace(key_of(attachment.segment, attachment.writable), std::move(segment));
}

std::shared_ptr<const MappedSegment> Mappings::add_window(const wire::Attachment& attachment, Fd descriptor,
                                                          const wire::Pool& pool, const wire::Grant& grant) {
  if (auto known = find(grant)) return known;
  if (windows_.size() > 2 * windows_when_counted_) {
    std::erase_if(windows_, [](const auto& entry) { return entry.second.expired(); });
    windows_when_counted_ = windows_.size();
  }
  const ByteRange range = window_of(grant);
  auto window = map_segment(attachment, std::move(descriptor), pool, range);
  windows_[{key_of(grant.segment, grant.writable), range.begin, range.end}] = window;
  if (range.size() <= 2 * kSmallWindow) latest_small_windows_.push_back(window);
  if (latest_small_windows_.size() > kSmallWindowsKept) latest_small_windows_.pop_front();
  return window;
}

std::shared_ptr<const MappedSegment> Mappings::find(const wire::Grant& grant) const {
  const std::uint64_t key = key_of(grant.segment, grant.writable);
  if (const auto whole = segments_.find(key); whole != segments_.end()) return whole->second;
  const ByteRange range = window_of(grant);
  const auto window = windows_.find({key, range.begin, range.end});
  return window == windows_.end() ? nullptr : window->second.lock();
}

void Mappings::forget(std::uint64_t segment) {
  for (const bool writable : {false, true}) segments_.erase(key_of(segment, writable));
}

void Mappings::forget_unused() {
  std::erase_if(segments_, [](const auto& entry) { return entry.second.use_count() == 1; });
  latest_small_windows_.clear();
  in_use_when_counted_ = segments_.size();
  descriptors_since_counted_ = 0;
}

void Mappings::limit_unused() {
  if (segments_.size() > in_use_when_counted_ + kMostUnused || descriptors_since_counted_ > kMostUnusedDescriptors)
    forget_unused();
}

// It is done for each grant, since the program may have closed the descriptor by the time that the cell is needed.
bool Mappings::map_cell(std::uint32_t pool, std::uint32_t index) {
  const auto found = control_tables_.find(pool);
  if (found == control_tables_.end()) return false;
  ControlTable& table = found->second;
  const std::uint32_t window = index / kWindowCells;
  if (table.windows.contains(window)) return true;
  const int file = table.file.get();
  if (file < 0) return false;
  table.windows.emplace(window, MappedFile(file, window * kWindowBytes, kWindowBytes,
                                           table.writable ? MappedFile::Access::write : MappedFile::Access::read));
  return true;
}

shared::ControlCell& Mappings::cell(std::uint32_t pool, std::uint32_t index) {
  const MappedFile& window = control_tables_.at(pool).windows.at(index / kWindowCells);
  return reinterpret_cast<shared::ControlCell*>(window.data())[index % kWindowCells];
}

}  // namespace tensord::detail
