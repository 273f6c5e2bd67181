#pragma once

#include <atomic>

#include "connection.hpp"
#include "formats.hpp"

namespace tensord::gst {

// Makes the sink's buffers into pool tensors, without a copy where it can. It belongs to the streaming thread.
class Packer {
 public:
  // At most `most_imports` of upstream's DMA-BUFs are with the receivers at once, so that a device keeps some to fill.
  Packer(std::shared_ptr<const Client> client, std::string pool, unsigned most_imports);

  void set_caps(const GstCaps* caps);
  // The buffer's own bytes, or an empty tensor if they cannot be shared.
  Tensor share(GstBuffer* buffer);
  // In the default layout. `timeout` is how long to wait for room.
  [[nodiscard]] Tensor copy(GstBuffer* buffer, Seconds timeout) const;
  // After a full stop of the daemon, the imports that were out never come back.
  void forget_imports();

 private:
  [[nodiscard]] GstVideoInfo layout_of(GstBuffer* buffer) const;
  [[nodiscard]] Tensor shaped(const Tensor& bytes, const GstVideoInfo& layout) const;
  Tensor import(GstBuffer* buffer, GstMemory* memory);

  const std::shared_ptr<const Client> client_;
  const std::string pool_;
  const unsigned most_imports_;
  std::optional<GstVideoInfo> video_;
  std::shared_ptr<std::atomic<unsigned>> imports_;
  bool can_import_ = true;
};

}  // namespace tensord::gst
