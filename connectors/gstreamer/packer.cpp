#include "packer.hpp"

#include <gst/allocators/gstdmabuf.h>

#include <algorithm>

#include "memory.hpp"

namespace tensord::gst {

Packer::Packer(std::shared_ptr<const Client> client, std::string pool, unsigned most_imports)
    : client_(std::move(client)), pool_(std::move(pool)), most_imports_(most_imports) {
  forget_imports();
}

void Packer::set_caps(const GstCaps* caps) { video_ = raw_video_in(caps); }

void Packer::forget_imports() {
  imports_ = std::make_shared<std::atomic<unsigned>>(0);
  can_import_ = true;
}

GstVideoInfo Packer::layout_of(GstBuffer* buffer) const {
  GstVideoInfo layout = *video_;
  if (const GstVideoMeta* meta = gst_buffer_get_video_meta(buffer)) {
    if (meta->format != GST_VIDEO_INFO_FORMAT(&layout) || meta->width < static_cast<guint>(layout.width) ||
        meta->height < static_cast<guint>(layout.height))
      refuse("a buffer's video meta contradicts its caps");
    std::ranges::copy(meta->offset, layout.offset);
    std::ranges::copy(meta->stride, layout.stride);
  }
  return layout;
}

// Empty if a frame with this layout cannot be described.
Tensor Packer::shaped(const Tensor& bytes, const GstVideoInfo& layout) const {
  if (fourcc_of(layout) == 0) {
    if (!same_layout(layout, *video_) || bytes.size() < video_->size) return {};
    return bytes.slice(0, 0, video_->size);
  }
  if (end_of_pixels(layout).value_or(SIZE_MAX) > bytes.size()) return {};
  try {
    return bytes.as_image(image_of(layout));
  } catch (const Error&) {
    // A planar image takes in its last row's padding, which a cropped frame may lack.
    return {};
  }
}

Tensor Packer::share(GstBuffer* buffer) {
  if (gst_buffer_n_memory(buffer) != 1 || gst_buffer_get_size(buffer) == 0) return {};
  GstMemory* memory = gst_buffer_peek_memory(buffer, 0);
  Tensor bytes = freeze_memory(memory);
  if (!bytes && gst_is_dmabuf_memory(memory) != FALSE) bytes = import(buffer, memory);
  // A pool is a boundary of trust, so one that was named is the only one to use.
  if (!bytes || bytes.pool().empty() || (!pool_.empty() && bytes.pool() != pool_)) return {};
  return video_ ? shaped(bytes, layout_of(buffer)) : bytes;
}

Tensor Packer::import(GstBuffer* buffer, GstMemory* memory) {
  if (!can_import_ || *imports_ >= most_imports_) return {};
  // While this reference lasts, upstream neither writes the buffer nor gives it back to its device.
  gst_buffer_ref(buffer);
  ++*imports_;
  const auto release = [buffer, imports = imports_] {
    --*imports;
    gst_buffer_unref(buffer);
  };
  Tensor whole;
  try {
    whole = client_->import_dma_buf(gst_dmabuf_memory_get_fd(memory), {.pool = pool_, .on_release = release});
  } catch (const Error& error) {
    release();
    can_import_ = error.code() == Code::out_of_memory || error.code() == Code::unavailable;
    GST_CAT_INFO(plugin_log(), "a DMA-BUF is copied: %s", error.what());
    return {};
  }
  return whole.slice(0, memory->offset, memory->offset + memory->size);
}

Tensor Packer::copy(GstBuffer* buffer, Seconds timeout) const {
  const std::size_t available = gst_buffer_get_size(buffer);
  const std::size_t size = video_ ? video_->size : available;
  const bool as_it_is = !video_ || (same_layout(layout_of(buffer), *video_) && available >= size);
  // GStreamer does not check that the planes of a GstVideoMeta lie in their buffer.
  if (!as_it_is && end_of_pixels(layout_of(buffer)).value_or(0) > available) {
    refuse("a buffer of " + std::to_string(available) + " bytes is too small for a frame of its caps, which has " +
           std::to_string(size));
  }

  const Placement placement{.pool = pool_, .timeout = timeout};
  const auto length = static_cast<std::int64_t>(size);
  Tensor bytes = client_->empty({length}, DType::uint8, placement);
  if (size == 0) return bytes;
  {
    const WriteGuard guard = bytes.write();
    if (as_it_is) {
      if (gst_buffer_extract(buffer, 0, guard.raw_data(), size) != size)
        refuse("a buffer cannot be mapped for reading");
    } else {
      const Owned<GstBuffer> target(
          gst_buffer_new_wrapped_full(kPlainMemory, guard.raw_data(), size, 0, size, nullptr, nullptr));
      copy_frame(*video_, buffer, target.get());
    }
  }
  if (!video_) return bytes;
  return fourcc_of(*video_) != 0 ? bytes.as_image(image_of(*video_)) : bytes;
}

}  // namespace tensord::gst
