#include "memory.hpp"

#include <gst/allocators/gstdmabuf.h>

#include <mutex>

namespace tensord::gst {
namespace {

struct Backing {
  Tensor bytes;  // They start where the memory's offset is 0. Empty for a stand-in.
  std::mutex mutex{};
  bool frozen = false;
};

GQuark backing_quark() {
  static const GQuark quark = g_quark_from_static_string("tensord-backing");
  return quark;
}

GstMemory* backed(GstMemory* memory, Tensor bytes) {
  if (bytes && !bytes.writable()) GST_MINI_OBJECT_FLAG_SET(memory, GST_MEMORY_FLAG_READONLY);
  gst_mini_object_set_qdata(GST_MINI_OBJECT(memory), backing_quark(), new Backing{std::move(bytes)},
                            [](gpointer backing) { delete static_cast<Backing*>(backing); });
  return memory;
}

GstMemory* dma_memory_over(const Tensor& bytes) {
  const auto offset = static_cast<std::int64_t>(bytes.offset());
  const auto size = static_cast<std::int64_t>(bytes.size());
  Tensor from_start = bytes.as_strided({offset + size}, {1}, -offset);
  const Owned<GstAllocator> allocator(gst_dmabuf_allocator_new());
  GstMemory* memory = gst_dmabuf_allocator_alloc(allocator.get(), bytes.export_dma_buf(), offset + size);
  gst_memory_resize(memory, offset, size);
  return backed(memory, std::move(from_start));
}

// GStreamer copies memory that has two owners before it writes, and its pools discard such memory. The receivers are
// those owners, for good.
bool add_owners(GstMemory* memory) {
  if (gst_memory_lock(memory, GST_LOCK_FLAG_EXCLUSIVE) == FALSE) return false;
  if (gst_memory_lock(memory, GST_LOCK_FLAG_EXCLUSIVE) != FALSE) return true;
  gst_memory_unlock(memory, GST_LOCK_FLAG_EXCLUSIVE);
  return false;
}

}  // namespace

Tensor bytes_at(const Tensor& tensor, std::size_t size) {
  // An image of a format that tensord does not know is plain bytes, whatever the dtype was.
  const Tensor first =
      tensor.dtype() == DType::uint8
          ? tensor
          : tensor.as_strided({1}, {0}).as_image({.fourcc = parse_fourcc("data"), .width = 1, .height = 1});
  return first.as_strided({static_cast<std::int64_t>(size)}, {1});
}

GstMemory* memory_over(const Tensor& bytes) {
  if (bytes.memory() == Memory::dma) return dma_memory_over(bytes);
  return backed(gst_memory_new_wrapped(kPlainMemory, const_cast<void*>(bytes.raw_data()), bytes.size(), 0, bytes.size(),
                                       nullptr, nullptr),
                bytes);
}

void mark_as_stand_in(GstMemory* memory) { backed(memory, {}); }

Tensor freeze_memory(GstMemory* memory) {
  GstMemory* whole = memory->parent != nullptr ? memory->parent : memory;
  auto* backing = static_cast<Backing*>(gst_mini_object_get_qdata(GST_MINI_OBJECT(whole), backing_quark()));
  if (backing == nullptr) return {};
  const std::lock_guard lock(backing->mutex);
  backing->frozen = backing->frozen || add_owners(whole);
  if (!backing->frozen || !backing->bytes) return {};
  const auto offset = static_cast<std::int64_t>(memory->offset);
  return backing->bytes.slice(0, offset, offset + static_cast<std::int64_t>(memory->size));
}

}  // namespace tensord::gst
