#include "unpacker.hpp"

#include "memory.hpp"

namespace tensord::gst {
namespace {

std::string summary_of(const Tensor& tensor) {
  if (const auto image = tensor.image()) {
    return "a " + std::to_string(image->width) + "x" + std::to_string(image->height) + " " +
           fourcc_name(image->fourcc) + " image" + (image->modifier != 0 ? " with a modifier" : "");
  }
  std::string shape;
  for (const std::int64_t extent : tensor.shape()) shape += (shape.empty() ? "" : ", ") + std::to_string(extent);
  return "a " + std::string(to_string(tensor.dtype())) + " tensor of shape (" + shape + ")";
}

// The bytes of one pixel, if the tensor is rows by columns and perhaps by channels. Otherwise 0.
std::int64_t pixel_bytes(const Tensor& tensor) {
  const Dims shape = tensor.shape();
  const int sample = tensor.dtype() == DType::uint8 ? 1 : tensor.dtype() == DType::uint16 ? 2 : 0;
  if (shape.size() < 2 || shape.size() > 3 || shape[0] > G_MAXINT || shape[1] > G_MAXINT) return 0;
  return sample * (shape.size() == 3 ? shape[2] : 1);
}

GstVideoFormat usual_format(const Tensor& tensor) {
  if (const auto image = tensor.image()) return format_of(image->fourcc);
  const std::int64_t bytes = pixel_bytes(tensor);
  if (tensor.dtype() == DType::uint16) return bytes == 2 ? GST_VIDEO_FORMAT_GRAY16_LE : GST_VIDEO_FORMAT_UNKNOWN;
  if (bytes == 1) return GST_VIDEO_FORMAT_GRAY8;
  return bytes == 3 ? GST_VIDEO_FORMAT_RGB : bytes == 4 ? GST_VIDEO_FORMAT_RGBA : GST_VIDEO_FORMAT_UNKNOWN;
}

void complete_video(GstStructure* fields, const Tensor& tensor) {
  const auto lacks = [&](const char* name) { return gst_structure_has_field(fields, name) == FALSE; };
  if (lacks("format")) {
    const GstVideoFormat format = usual_format(tensor);
    if (format == GST_VIDEO_FORMAT_UNKNOWN) {
      refuse("there is no video format for " + summary_of(tensor) +
             "; send uint8 as (height, width) or with 3 or 4 channels, or say what it is in the property caps");
    }
    gst_structure_set(fields, "format", G_TYPE_STRING, gst_video_format_to_string(format), nullptr);
  }
  if (const auto image = tensor.image(); image || pixel_bytes(tensor) != 0) {
    const auto width = static_cast<gint>(image ? image->width : tensor.shape()[1]);
    const auto height = static_cast<gint>(image ? image->height : tensor.shape()[0]);
    if (lacks("width")) gst_structure_set(fields, "width", G_TYPE_INT, width, nullptr);
    if (lacks("height")) gst_structure_set(fields, "height", G_TYPE_INT, height, nullptr);
  }
  if (lacks("framerate")) gst_structure_set(fields, "framerate", GST_TYPE_FRACTION, 0, 1, nullptr);
}

Owned<GstCaps> caps_for(const Tensor& tensor, const std::string& given) {
  const bool is_bytes = !tensor.image() && tensor.dtype() == DType::uint8 && tensor.shape().size() == 1;
  const char* text = !given.empty() ? given.c_str() : is_bytes ? "application/octet-stream" : "video/x-raw";
  Owned<GstCaps> caps(gst_caps_from_string(text));
  if (!caps || gst_caps_is_fixed(caps.get()) == FALSE) {
    refuse("a message's caps must be one media type with one value for each field, and these are: " +
           std::string(Owned<gchar>(g_strescape(text, nullptr)).get()));
  }
  // They name a kind of memory, which is for the source to say.
  gst_caps_set_features(caps.get(), 0, nullptr);
  GstStructure* fields = gst_caps_get_structure(caps.get(), 0);
  if (gst_structure_has_name(fields, "video/x-raw") != FALSE) complete_video(fields, tensor);
  return caps;
}

bool is_array_of_pixels(const Tensor& tensor, const GstVideoInfo& video) {
  const bool is_packed = GST_VIDEO_INFO_N_PLANES(&video) == 1 && !GST_VIDEO_FORMAT_INFO_IS_COMPLEX(video.finfo) &&
                         (fourcc_of(video) != 0 || GST_VIDEO_FORMAT_INFO_W_SUB(video.finfo, 1) == 0);
  return is_packed && pixel_bytes(tensor) != 0 && pixel_bytes(tensor) == GST_VIDEO_INFO_COMP_PSTRIDE(&video, 0) &&
         (tensor.dtype() == DType::uint8 || video.finfo->bits == 16) && tensor.shape()[0] == video.height &&
         tensor.shape()[1] == video.width;
}

// All bytes of a frame in the default layout: in one axis, or with the planes' rows below each other.
bool is_whole_frame(const Tensor& tensor, const GstVideoInfo& video) {
  const Dims shape = tensor.shape();
  if (tensor.dtype() != DType::uint8 || tensor.size() != video.size) return false;
  return shape.size() == 1 || (GST_VIDEO_INFO_N_PLANES(&video) > 1 && shape.back() == video.stride[0]);
}

bool is_frame_of(const Tensor& tensor, const GstVideoInfo& video) {
  const auto image = tensor.image();
  if (!image) return is_array_of_pixels(tensor, video) || is_whole_frame(tensor, video);
  return image->modifier == 0 && format_of(image->fourcc) == GST_VIDEO_INFO_FORMAT(&video) &&
         image->planes.size() == GST_VIDEO_INFO_N_PLANES(&video) && std::cmp_equal(image->width, video.width) &&
         std::cmp_equal(image->height, video.height);
}

// Whether each row is contiguous, and they follow each other at any distance.
bool has_plain_rows(const Tensor& pixels) {
  const Tensor row = pixels.select(0, 0);
  return row.is_contiguous() && std::cmp_greater_equal(pixels.strides()[0], row.nbytes()) &&
         pixels.strides()[0] <= G_MAXINT;
}

Owned<GstBuffer> buffer_over(const Tensor& tensor, std::size_t size) {
  GstMemory* memory = size > 0 ? memory_over(bytes_at(tensor, size)) : nullptr;
  Owned<GstBuffer> buffer(gst_buffer_new());
  if (memory != nullptr) gst_buffer_append_memory(buffer.get(), memory);
  return buffer;
}

// A tensor ends with its last pixel, but its buffer usually has the padding of the last row too.
bool has_bytes(const Tensor& tensor, std::size_t size) {
  try {
    return static_cast<bool>(bytes_at(tensor, size));
  } catch (const Error&) {
    return false;
  }
}

}  // namespace

bool Unpacker::describe(const Tensor& tensor, const std::string& given) {
  Key key{given, tensor.dtype(), tensor.shape().to_vector(), tensor.image()};
  if (key == key_) return false;
  Owned<GstCaps> caps = caps_for(tensor, given);
  const std::optional<GstVideoInfo> video = raw_video_in(caps.get());
  if (video ? !is_frame_of(tensor, *video) : key.image && !tensor.is_contiguous())
    refuse("a message is " + summary_of(tensor) + ", which does not match its caps: " + text_of(caps.get()));

  const bool changed = !caps_ || gst_caps_is_equal(caps.get(), caps_.get()) == FALSE;
  key_ = std::move(key);
  caps_ = std::move(caps);
  video_ = video;
  return changed;
}

Unpacker::Unpacked Unpacker::unpack(const Tensor& tensor, bool any_layout) const {
  const bool has_rows = video_ && !key_->image && is_array_of_pixels(tensor, *video_);
  const bool usable = tensor.memory() != Memory::cuda &&
                      (key_->image || tensor.is_contiguous() || (has_rows && has_plain_rows(tensor)));
  const Tensor host = usable ? tensor : tensor.clone({.memory = Memory::mem});
  if (!video_) return {buffer_over(host, host.nbytes()), !usable};

  GstVideoInfo layout = *video_;
  if (const auto image = host.image()) {
    for (std::size_t plane = 0; plane < image->planes.size(); ++plane) {
      layout.offset[plane] = image->planes[plane].offset - host.offset();
      layout.stride[plane] = static_cast<gint>(image->planes[plane].pitch);
    }
  } else if (has_rows) {
    layout.stride[0] = static_cast<gint>(host.is_contiguous() ? host.nbytes() / layout.height : host.strides()[0]);
  } else {
    return {buffer_over(host, layout.size), !usable};
  }
  Unpacked frame = unpack_frame(host, layout, any_layout);
  frame.copied = frame.copied || !usable;
  return frame;
}

Unpacker::Unpacked Unpacker::unpack_frame(const Tensor& tensor, const GstVideoInfo& layout, bool any_layout) const {
  // tensord has checked the planes only of the formats that it knows.
  const std::optional<std::size_t> end = end_of_pixels(layout);
  if (!end || (tensor.shape().size() == 1 && *end > tensor.nbytes()))
    refuse("the planes of " + summary_of(tensor) + " do not fit in it; give each plane's offset and pitch");

  const bool is_default = same_layout(layout, *video_) && has_bytes(tensor, video_->size);
  Owned<GstBuffer> buffer = buffer_over(tensor, is_default ? video_->size : *end);
  add_video_meta(buffer.get(), layout);
  if (is_default || any_layout) return {std::move(buffer)};

  // Its padding would otherwise show what this process had on its heap.
  Owned<GstBuffer> copy = buffer_over(zeros({static_cast<std::int64_t>(video_->size)}, DType::uint8), video_->size);
  copy_frame(*video_, buffer.get(), copy.get());
  return {std::move(copy), true};
}

}  // namespace tensord::gst
