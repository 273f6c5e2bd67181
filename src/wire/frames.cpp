#include "wire/frames.hpp"

#include <algorithm>

#include "base/fail.hpp"
#include "base/sizes.hpp"

namespace tensord::wire {

std::span<char> FrameDecoder::space() {
  constexpr std::size_t kSmallest = 16 * kKiB;  // Its pages take memory only once they are written.
  constexpr std::size_t kLargestKept = 64 * kKiB;
  const std::size_t pending = end_ - begin_;
  const bool grow = pending >= capacity_ - capacity_ / 4;
  if (grow || (pending == 0 && capacity_ > kLargestKept)) {
    const std::size_t capacity = grow ? std::max(kSmallest, 2 * capacity_) : kSmallest;
    auto buffer = std::make_unique_for_overwrite<char[]>(capacity);
    std::copy_n(buffer_.get() + begin_, pending, buffer.get());
    buffer_ = std::move(buffer);
    capacity_ = capacity;
  } else if (begin_ != 0) {
    std::copy_n(buffer_.get() + begin_, pending, buffer_.get());
  }
  begin_ = 0;
  end_ = pending;
  return {buffer_.get() + end_, capacity_ - end_};
}

std::optional<std::string_view> FrameDecoder::next() {
  if (end_ - begin_ < kHeaderBytes) return std::nullopt;
  std::size_t length = 0;
  for (std::size_t byte = kHeaderBytes; byte-- > 0;) {
    length = length << 8 | static_cast<unsigned char>(buffer_[begin_ + byte]);
  }
  if (length > max_frame_bytes_) {
    fail(Code::invalid_argument, "malformed frame: it announces ", length, " bytes, and the limit is ",
         format_bytes(max_frame_bytes_));
  }
  if (end_ - begin_ - kHeaderBytes < length) return std::nullopt;
  const std::string_view frame(buffer_.get() + begin_ + kHeaderBytes, length);
  begin_ += kHeaderBytes + length;
  return frame;
}

}  // namespace tensord::wire
