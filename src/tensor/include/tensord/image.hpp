#pragma once

#include <tensord/export.h>

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace tensord {

struct Plane {
  std::uint64_t offset = 0;  ///< Of its first row, in bytes.
  std::uint32_t pitch = 0;   ///< The bytes from one row to the next. In a request, 0 for the default.

  bool operator==(const Plane&) const = default;
};

/// How a tensor's bytes make a picture, in the terms of V4L2, DRM and EGL. docs/guides/images.md lists the formats.
struct Image {
  std::uint32_t fourcc = 0;  ///< A `V4L2_PIX_FMT_*` or a `DRM_FORMAT_*`, or from `parse_fourcc`.
  std::uint32_t width = 0;   ///< In pixels.
  std::uint32_t height = 0;
  /// At most four. In a request, those that are left out follow the last one, with a pitch to match the first.
  std::vector<Plane> planes{};
  std::uint64_t modifier = 0;  ///< A `DRM_FORMAT_MOD_*`; 0 is linear.

  bool operator==(const Image&) const = default;
};

/// From up to four characters, such as "NV12". "RGB" and "BGR" stand for "RGB3" and "BGR3".
TENSORD_API std::uint32_t parse_fourcc(std::string_view name);
/// Without the spaces that pad it. A code that is not printable comes out as "0x" and eight digits, which parses too.
TENSORD_API std::string fourcc_name(std::uint32_t fourcc);

}  // namespace tensord
