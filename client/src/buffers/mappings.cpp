#include "buffers/mappings.hpp"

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

void unmap(const MappedSegment* segment) {
  std::unique_ptr<const MappedSegment> owned(segment);
  if (segment->device != nullptr || segment->page_lock) destroy_in_background(std::move(owned));
}

}  // namespace

std::shared_ptr<const MappedSegment> map_segment(const wire::Attachment& attachment, Fd descriptor,
                                                 const wire::Pool& pool) {
  const memory::Mapper& mapper = memory::mapper_for(static_cast<Memory>(pool.memory));
  auto mapping = mapper.map(std::move(descriptor), {attachment.size, attachment.writable, pool.device});
  memory::Device* device = mapping->device();
  return {new MappedSegment{std::move(mapping), attachment.size, attachment.shm_name, attachment.writable, device},
          unmap};
}

void Mappings::add(const wire::Attachment& attachment, Fd descriptor, const wire::Pool& pool) {
  if (attachment.segment == 0) {
    ControlTable& table =
        control_tables_.try_emplace(attachment.pool, ControlTable{.writable = attachment.writable}).first->second;
    if (table.file.get() < 0) table.file = KeptFd(std::move(descriptor));
    return;
  }
  if (find(attachment.segment, attachment.writable)) return;
  if (memory::mapper_for(static_cast<Memory>(pool.memory)).keeps_descriptors()) ++descriptors_since_counted_;
  add(attachment, map_segment(attachment, std::move(descriptor), pool));
}

void Mappings::add(const wire::Attachment& attachment, std::shared_ptr<const MappedSegment>&& segment) {
  segments_.try_emplace(key_of(attachment.segment, attachment.writable), std::move(segment));
}

std::shared_ptr<const MappedSegment> Mappings::find(std::uint64_t segment, bool writable) const {
  const auto found = segments_.find(key_of(segment, writable));
  return found == segments_.end() ? nullptr : found->second;
}

void Mappings::forget(std::uint64_t segment) {
  for (const bool writable : {false, true}) segments_.erase(key_of(segment, writable));
}

void Mappings::forget_unused() {
  std::erase_if(segments_, [](const auto& entry) { return entry.second.use_count() == 1; });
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
