#include "tensors/private_view.hpp"

#include <cstring>

#include "buffers/local_storage.hpp"
#include "session/session.hpp"
#include "tensors/tensor_access.hpp"

namespace tensord::detail {
namespace {

// Up to here a copy costs less than the round trip and the mapping.
constexpr std::uint64_t kLargestCopied = 64 * kKiB;

// Both return storage for the range of the buffer, which starts at a multiple of kAlignment.

StorageRef map_privately(const StorageRef& buffer, ByteRange range) {
  const PoolStorage& pooled = pool_storage_in(*buffer);
  const Response response = pooled.reopen();
  // Whole huge pages where the segment has them, or the ends would be mapped in small ones.
  const std::uint64_t begin = pooled.offset_in_segment() + range.begin;
  const std::uint64_t first = round_down(begin, huge_page_size());
  const std::uint64_t last =
      std::min(round_up(begin + range.size(), huge_page_size()), response.reply.attachments.front().size);
  const auto mapping = std::make_shared<MappedFile>(response.descriptors.front().get(), first, last - first,
                                                    MappedFile::Access::copy_on_write);
  return LocalStorage::external(mapping->data() + (begin - first), range.size(), true, [mapping, buffer] {});
}

StorageRef copy(const StorageRef& buffer, ByteRange range) {
  StorageRef copied = LocalStorage::on_heap(range.size(), false);
  const CpuAccess access(*buffer, false);
  if (!range.empty()) std::memcpy(copied->data(), buffer->data() + range.begin, range.size());
  return copied;
}

StorageRef private_storage(const StorageRef& buffer, ByteRange range, bool may_copy) {
  // A copy would not show what a writer of the buffer changes later.
  if (range.empty() || (may_copy && buffer->frozen() && range.size() <= kLargestCopied)) return copy(buffer, range);
  try {
    if (buffer->memory() == Memory::shm) return map_privately(buffer, range);
  } catch (const Error& error) {
    if (error.code() == Code::out_of_memory) {
      fail(Code::out_of_memory, error.what(), "; each export of a read-only tensor to torch or DLPack is a mapping of ",
           "its own, so keep one and use it again, or export a whole bundle at once");
    }
    if (error.code() != Code::unavailable) throw;
  }
  if (!may_copy) fail(Code::unsupported, "this read-only memory can be exported safely only as a copy");
  return copy(buffer, range);
}

}  // namespace

std::vector<Tensor> private_views(std::span<const Tensor> tensors, bool may_copy) {
  struct Group {
    ByteRange range{UINT64_MAX, 0};
    StorageRef storage;
  };
  std::map<const Storage*, Group> groups;
  for (const Tensor& tensor : tensors) {
    const TensorState& state = state_of(tensor);
    // A GPU has no copy-on-write.
    if (state.storage->writable() || state.storage->device() != nullptr) continue;
    ByteRange& range = groups[state.storage.get()].range;
    const ByteRange extent = state.layout.extent();
    range = {std::min(range.begin, round_down(extent.begin, kAlignment)), std::max(range.end, extent.end)};
  }

  std::vector<Tensor> views;
  views.reserve(tensors.size());
  for (const Tensor& tensor : tensors) {
    const TensorState& state = state_of(tensor);
    const auto found = groups.find(state.storage.get());
    if (found == groups.end()) {
      views.push_back(tensor);
      continue;
    }
    Group& group = found->second;
    if (!group.storage) group.storage = private_storage(state.storage, group.range, may_copy);
    views.push_back(make_tensor({group.storage, state.layout.at_offset(state.layout.offset() - group.range.begin)}));
  }
  return views;
}

}  // namespace tensord::detail
