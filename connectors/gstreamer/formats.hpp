#pragma once

#include <gst/video/video.h>
#include <tensord/image.hpp>

#include <optional>

#include "glib.hpp"

// GStreamer's raw video in the terms of tensord's images. A GstVideoInfo's offsets and strides are a frame's layout.
namespace tensord::gst {

// The default layout, or nothing for caps that are not raw video. Throws if they are incomplete.
std::optional<GstVideoInfo> raw_video_in(const GstCaps* caps);

// 0 if such frames cannot be images. They then travel as bytes in the default layout.
std::uint32_t fourcc_of(const GstVideoInfo& video);
// GST_VIDEO_FORMAT_UNKNOWN if there is none.
GstVideoFormat format_of(std::uint32_t fourcc);
// Raw video in each format that can be an image.
Owned<GstCaps> image_caps();

Image image_of(const GstVideoInfo& layout);
bool same_layout(const GstVideoInfo& one, const GstVideoInfo& other);
// Where the last pixel ends, for a format that is packed or can be an image. Nothing if rows overlap or run backwards.
std::optional<std::size_t> end_of_pixels(const GstVideoInfo& layout);

void add_video_meta(GstBuffer* buffer, const GstVideoInfo& layout);
// Each buffer has the layout in its GstVideoMeta, or else the default one.
void copy_frame(const GstVideoInfo& video, GstBuffer* from, GstBuffer* to);

}  // namespace tensord::gst
