#pragma once

#include <tensord/tensord.hpp>

#include "formats.hpp"

namespace tensord::gst {

// Makes the source's tensors into buffers, without a copy where it can. It trusts no sender: a tensor that is not what
// its caps say is refused. It belongs to the streaming thread.
class Unpacker {
 public:
  struct Unpacked {
    Owned<GstBuffer> buffer;
    bool copied = false;
  };

  // Works out the caps of a tensor from those that are given, which may be empty or lack what the tensor itself shows.
  // Returns whether they differ from the last one's.
  bool describe(const Tensor& tensor, const std::string& given);
  // Null before the first tensor.
  [[nodiscard]] GstCaps* caps() const { return caps_.get(); }

  // The tensor that was described last. Unless `any_layout`, a frame gets the default layout of its caps.
  [[nodiscard]] Unpacked unpack(const Tensor& tensor, bool any_layout) const;

 private:
  // All that decides the caps.
  struct Key {
    std::string given;
    DType dtype;
    std::vector<std::int64_t> shape;
    std::optional<Image> image;

    bool operator==(const Key&) const = default;
  };

  [[nodiscard]] Unpacked unpack_frame(const Tensor& tensor, const GstVideoInfo& layout, bool any_layout) const;

  std::optional<Key> key_;
  Owned<GstCaps> caps_;
  std::optional<GstVideoInfo> video_;
};

}  // namespace tensord::gst
