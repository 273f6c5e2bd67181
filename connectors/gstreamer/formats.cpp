#include "formats.hpp"

#include <algorithm>
#include <array>

namespace tensord::gst {
namespace {

struct Pairing {
  GstVideoFormat format;
  std::uint32_t fourcc;
};

constexpr Pairing pairing(GstVideoFormat format, std::string_view name) {
  return {format, GST_MAKE_FOURCC(name[0], name[1], name[2], name[3])};
}

// A format is sent with the first of its fourccs. DRM names the bytes of a pixel from the last to the first.
constexpr std::array kPairings{
    pairing(GST_VIDEO_FORMAT_RGB, "RGB3"),       pairing(GST_VIDEO_FORMAT_RGB, "BG24"),
    pairing(GST_VIDEO_FORMAT_BGR, "BGR3"),       pairing(GST_VIDEO_FORMAT_BGR, "RG24"),
    pairing(GST_VIDEO_FORMAT_RGBA, "AB24"),      pairing(GST_VIDEO_FORMAT_RGBx, "XB24"),
    pairing(GST_VIDEO_FORMAT_BGRA, "AR24"),      pairing(GST_VIDEO_FORMAT_BGRx, "XR24"),
    pairing(GST_VIDEO_FORMAT_NV12, "NV12"),      pairing(GST_VIDEO_FORMAT_NV21, "NV21"),
    pairing(GST_VIDEO_FORMAT_I420, "YU12"),      pairing(GST_VIDEO_FORMAT_YV12, "YV12"),
    pairing(GST_VIDEO_FORMAT_NV16, "NV16"),      pairing(GST_VIDEO_FORMAT_P010_10LE, "P010"),
    pairing(GST_VIDEO_FORMAT_YUY2, "YUYV"),      pairing(GST_VIDEO_FORMAT_UYVY, "UYVY"),
    pairing(GST_VIDEO_FORMAT_Y42B, "YU16"),      pairing(GST_VIDEO_FORMAT_Y444, "YU24"),
    pairing(GST_VIDEO_FORMAT_NV61, "NV61"),      pairing(GST_VIDEO_FORMAT_NV24, "NV24"),
    pairing(GST_VIDEO_FORMAT_GRAY8, "GREY"),     pairing(GST_VIDEO_FORMAT_GRAY8, "R8  "),
    pairing(GST_VIDEO_FORMAT_GRAY16_LE, "Y16 "), pairing(GST_VIDEO_FORMAT_GRAY16_LE, "Z16 ")};

class MappedFrame {
 public:
  MappedFrame(GstVideoInfo video, GstBuffer* buffer, GstMapFlags flags) {
    if (gst_video_frame_map(&frame, &video, buffer, GstMapFlags(flags | int{GST_VIDEO_FRAME_MAP_FLAG_NO_REF})) == FALSE)
      refuse("a buffer cannot be mapped as the frame that its caps describe");
  }
  MappedFrame(const MappedFrame&) = delete;
  MappedFrame& operator=(const MappedFrame&) = delete;
  ~MappedFrame() { gst_video_frame_unmap(&frame); }

  GstVideoFrame frame;
};

}  // namespace

std::optional<GstVideoInfo> raw_video_in(const GstCaps* caps) {
  if (caps == nullptr || gst_structure_has_name(gst_caps_get_structure(caps, 0), "video/x-raw") == FALSE) return {};
  GstVideoInfo video;
  if (gst_video_info_from_caps(&video, caps) == FALSE || video.width <= 0 || video.height <= 0 || video.size == 0)
    refuse("the caps of raw video need a known format, a width and a height, and these are: " + text_of(caps));
  return video;
}

std::uint32_t fourcc_of(const GstVideoInfo& video) {
  const GstVideoFormat format = GST_VIDEO_INFO_FORMAT(&video);
  if ((format == GST_VIDEO_FORMAT_YUY2 || format == GST_VIDEO_FORMAT_UYVY) && video.width % 2 != 0) return 0;
  const auto* found = std::ranges::find(kPairings, format, &Pairing::format);
  return found != kPairings.end() ? found->fourcc : 0;
}

GstVideoFormat format_of(std::uint32_t fourcc) {
  const auto* found = std::ranges::find(kPairings, fourcc, &Pairing::fourcc);
  return found != kPairings.end() ? found->format : GST_VIDEO_FORMAT_UNKNOWN;
}

Owned<GstCaps> image_caps() {
  std::vector<GstVideoFormat> formats;
  for (const Pairing& known : kPairings) {
    if (formats.empty() || formats.back() != known.format) formats.push_back(known.format);
  }
  return Owned<GstCaps>(gst_video_make_raw_caps(formats.data(), formats.size()));
}

Image image_of(const GstVideoInfo& layout) {
  Image image{fourcc_of(layout), static_cast<std::uint32_t>(layout.width), static_cast<std::uint32_t>(layout.height)};
  for (guint plane = 0; plane < GST_VIDEO_INFO_N_PLANES(&layout); ++plane)
    image.planes.push_back({layout.offset[plane], static_cast<std::uint32_t>(layout.stride[plane])});
  return image;
}

bool same_layout(const GstVideoInfo& one, const GstVideoInfo& other) {
  const guint planes = GST_VIDEO_INFO_N_PLANES(&one);
  return std::equal(one.offset, one.offset + planes, other.offset) &&
         std::equal(one.stride, one.stride + planes, other.stride);
}

std::optional<std::size_t> end_of_pixels(const GstVideoInfo& layout) {
  std::size_t end = 0;
  for (guint plane = 0; plane < GST_VIDEO_INFO_N_PLANES(&layout); ++plane) {
    std::array<gint, GST_VIDEO_MAX_COMPONENTS> components{};
    gst_video_format_info_component(layout.finfo, plane, components.data());
    const gint first = components[0];
    const std::int64_t row =
        std::int64_t{GST_VIDEO_INFO_COMP_WIDTH(&layout, first)} * GST_VIDEO_INFO_COMP_PSTRIDE(&layout, first);
    const std::int64_t rows = GST_VIDEO_INFO_COMP_HEIGHT(&layout, first);
    if (layout.stride[plane] < row) return {};
    end = std::max(end, layout.offset[plane] + (rows - 1) * layout.stride[plane] + row);
  }
  return end;
}

void add_video_meta(GstBuffer* buffer, const GstVideoInfo& layout) {
  GstVideoInfo copy = layout;  // Before 1.24, the arrays are not taken as const.
  gst_buffer_add_video_meta_full(buffer, GST_VIDEO_FRAME_FLAG_NONE, GST_VIDEO_INFO_FORMAT(&copy), copy.width,
                                 copy.height, GST_VIDEO_INFO_N_PLANES(&copy), copy.offset, copy.stride);
}

void copy_frame(const GstVideoInfo& video, GstBuffer* from, GstBuffer* to) {
  MappedFrame source(video, from, GST_MAP_READ);
  MappedFrame target(video, to, GST_MAP_WRITE);
  if (gst_video_frame_copy(&target.frame, &source.frame) == FALSE) refuse("a frame does not match its caps");
}

}  // namespace tensord::gst
