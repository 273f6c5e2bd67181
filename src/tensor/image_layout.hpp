#pragma once

#include <tensord/image.hpp>

#include <array>
#include <type_traits>

#include "tensor/layout.hpp"

namespace tensord {

inline constexpr std::size_t kMaxPlanes = 4;
// What most devices ask of a row's start.
inline constexpr std::uint32_t kRowAlignment = 64;

// An Image as a tensor carries it. Its offsets count from the tensor's first element, so that it moves with the bytes.
//
// The tensor's layout follows from it: the pixels, for a known format of one plane; the bytes from the first plane to
// the end of the last, for one of several; and any number of bytes, for an unknown format or a modifier.
struct ImageLayout {
  std::uint64_t modifier = 0;
  std::uint32_t fourcc = 0;  // 0 in a tensor that is no image.
  std::uint32_t width = 0;
  std::uint32_t height = 0;
  std::uint32_t planes = 0;
  std::array<std::uint32_t, kMaxPlanes> offsets{};
  std::array<std::uint32_t, kMaxPlanes> pitches{};

  explicit operator bool() const { return fourcc != 0; }
  bool operator==(const ImageLayout&) const = default;
};
static_assert(std::is_trivially_copyable_v<ImageLayout>);

struct PlacedImage {
  ImageLayout image;
  Layout layout;
};

// Both fill in what the request leaves open. A new image's rows are padded; rows in existing bytes are taken as tight.
PlacedImage place_new_image(const Image& request);
PlacedImage place_image_in(const Image& request, ByteRange bytes);

// Throws unless a tensor of this layout can be this image. For what another process has described.
void require_image_of(const ImageLayout& image, const Layout& layout);

// With offsets from the start of the buffer.
Image describe_image(const ImageLayout& image, const Layout& layout);
Layout plane_layout(const ImageLayout& image, const Layout& layout, std::int64_t plane);
// What a device may touch, from the tensor's first element: the padding of the last row too.
std::uint64_t padded_size(const ImageLayout& image, const Layout& layout);

}  // namespace tensord
