#include "allocator.hpp"

#include <gst/base/gstbasesink.h>
#include <gst/video/video.h>

#include <cstring>

#include "memory.hpp"

namespace tensord::gst {
namespace {

// It keeps neither the sink nor its client alive, because elements such as compositor never let go of an allocator.
class Supply {
 public:
  Supply(GstElement* sink, const std::shared_ptr<const Client>& client, std::string pool)
      : client_(client), pool_(std::move(pool)) {
    g_weak_ref_init(&sink_, sink);
  }
  Supply(const Supply&) = delete;
  Supply& operator=(const Supply&) = delete;
  ~Supply() { g_weak_ref_clear(&sink_); }

  // Empty if the sink flushes first, or has gone.
  [[nodiscard]] Tensor take(std::size_t size) const {
    const Owned<GstElement> sink(static_cast<GstElement*>(g_weak_ref_get(&sink_)));
    const std::shared_ptr<const Client> client = client_.lock();
    if (!sink || !client) return {};
    const auto check = [&] {
      GstPad* pad = GST_BASE_SINK_PAD(sink.get());
      GST_OBJECT_LOCK(pad);
      const bool flushing = GST_PAD_IS_FLUSHING(pad);
      GST_OBJECT_UNLOCK(pad);
      return flushing ? GST_FLOW_FLUSHING : GST_FLOW_OK;
    };
    Tensor bytes;
    Wait{sink.get(), check}.until([&](Seconds timeout) {
      bytes = client->empty({static_cast<std::int64_t>(size)}, DType::uint8, {.pool = pool_, .timeout = timeout});
      return true;
    });
    return bytes;
  }

 private:
  mutable GWeakRef sink_{};
  const std::weak_ptr<const Client> client_;
  const std::string pool_;
};

struct GstTensordAllocator {
  GstAllocator parent;
  Supply* supply;
};
struct GstTensordAllocatorClass {
  GstAllocatorClass parent;
};
G_DEFINE_TYPE(GstTensordAllocator, gst_tensord_allocator, GST_TYPE_ALLOCATOR)

GstMemory* pool_memory(const Supply& supply, gsize size, const GstAllocationParams& params) {
  // A buffer of tensord starts on such a boundary. Only a larger one needs room to move.
  constexpr gsize kAlignment = 256;
  const gsize whole = params.prefix + size + params.padding;
  const Tensor bytes = whole > 0 ? supply.take(whole + (params.align < kAlignment ? 0 : params.align)) : Tensor();
  if (!bytes) return nullptr;
  const gsize skip = bytes.memory() == Memory::dma ? 0 : -reinterpret_cast<gsize>(bytes.raw_data()) & params.align;
  const Tensor aligned = bytes.slice(0, skip, skip + whole);
  if (whole > size && (params.flags & (GST_MEMORY_FLAG_ZERO_PREFIXED | GST_MEMORY_FLAG_ZERO_PADDED)) != 0) {
    const WriteGuard guard = aligned.write();
    std::memset(guard.raw_data(), 0, params.prefix);
    std::memset(guard.data<std::uint8_t>() + params.prefix + size, 0, params.padding);
  }
  GstMemory* memory = memory_over(aligned);
  gst_memory_resize(memory, static_cast<gssize>(params.prefix), size);
  return memory;
}

GstMemory* allocate_memory(GstAllocator* allocator, gsize size, GstAllocationParams* params) {
  try {
    const Supply& supply = *reinterpret_cast<GstTensordAllocator*>(allocator)->supply;
    if (GstMemory* memory = pool_memory(supply, size, *params)) return memory;
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the sink meets the same failure, and reports it.
  }
  GstMemory* memory = gst_allocator_alloc(nullptr, size, params);
  if (memory != nullptr) mark_as_stand_in(memory);
  return memory;
}

void gst_tensord_allocator_class_init(GstTensordAllocatorClass* type) {
  // Its memory belongs to GStreamer's own allocators, so it frees none.
  GST_ALLOCATOR_CLASS(type)->alloc = allocate_memory;
  G_OBJECT_CLASS(type)->finalize = [](GObject* object) {
    delete reinterpret_cast<GstTensordAllocator*>(object)->supply;
    G_OBJECT_CLASS(gst_tensord_allocator_parent_class)->finalize(object);
  };
}
void gst_tensord_allocator_init(GstTensordAllocator* /*allocator*/) {}

struct GstTensordFramePool {
  GstVideoBufferPool parent;
};
struct GstTensordFramePoolClass {
  GstVideoBufferPoolClass parent;
};
G_DEFINE_TYPE(GstTensordFramePool, gst_tensord_frame_pool, GST_TYPE_VIDEO_BUFFER_POOL)

void gst_tensord_frame_pool_class_init(GstTensordFramePoolClass* type) {
  // It allocates nothing in advance. A frame is sent only once, and it is the client's cache that reuses its memory.
  GST_BUFFER_POOL_CLASS(type)->start = [](GstBufferPool* /*pool*/) -> gboolean { return TRUE; };
}
void gst_tensord_frame_pool_init(GstTensordFramePool* /*pool*/) {}

}  // namespace

Owned<GstAllocator> new_allocator(GstElement* sink, const std::shared_ptr<const Client>& client, std::string pool) {
  void* object = gst_object_ref_sink(g_object_new(gst_tensord_allocator_get_type(), nullptr));
  static_cast<GstTensordAllocator*>(object)->supply = new Supply(sink, client, std::move(pool));
  return Owned<GstAllocator>(GST_ALLOCATOR(object));
}

Owned<GstBufferPool> new_frame_pool(GstAllocator* allocator, GstCaps* caps, guint size) {
  Owned<GstBufferPool> pool(
      GST_BUFFER_POOL(gst_object_ref_sink(g_object_new(gst_tensord_frame_pool_get_type(), nullptr))));
  GstStructure* config = gst_buffer_pool_get_config(pool.get());
  gst_buffer_pool_config_set_params(config, caps, size, 0, 0);
  gst_buffer_pool_config_set_allocator(config, allocator, nullptr);
  if (gst_buffer_pool_set_config(pool.get(), config) == FALSE) pool.reset();
  return pool;
}

}  // namespace tensord::gst
