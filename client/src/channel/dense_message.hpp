#pragma once

#include "buffers/pool_storage.hpp"
#include "channel/envelope.hpp"

namespace tensord::detail {

// The commonest message: one plain tensor that has no strides or offset of its own, and is neither an image nor a
// request. Its words are those of an Envelope, but go straight between the tensor and the ring.
class DenseMessage {
 public:
  static bool can_be(const TensorState& tensor) {
    return Envelope::is_plain(tensor) && !tensor.image && tensor.layout.offset() == 0 &&
           !has_own_strides(tensor.layout);
  }
  // The tensor must outlive it.
  DenseMessage(const TensorState& tensor, std::uint64_t sequence) : tensor_(tensor), sequence_(sequence) {}

  [[nodiscard]] std::span<const StorageRef> parts() const { return {&tensor_.storage, 1}; }
  [[nodiscard]] std::uint64_t sequence() const { return sequence_; }

  void write_to(shared::Entry& entry, std::uint32_t loan) const {
    const auto write = [&](std::size_t word, std::uint64_t value) {
      entry.words[word].store(value, std::memory_order_relaxed);
    };
    const Dims shape = tensor_.layout.shape();
    const PoolStorage& storage = pool_storage_in(*tensor_.storage);
    const std::uint64_t facts = facts_of_rank(shape.size()) | (tensor_.is_view ? kViewBit : 0) | loan |
                                static_cast<std::uint64_t>(tensor_.layout.dtype()) << 32 |
                                std::uint64_t{tensor_.base} << 48;
    // The borrower polls the first cache line, and would take it back while a later one is being fetched.
    for (std::size_t axis = shape.size(); axis-- > 0;) write(Envelope::kShapeWord + axis, shape[axis]);
    write(0, sequence_);
    write(1, facts);
    write(2, storage.buffer());
    write(3, storage.length());
    write(Envelope::kOffsetWord, 0);
  }

  static std::uint64_t facts_in(const shared::Entry& entry) { return entry.words[1].load(std::memory_order_relaxed); }
  static std::uint32_t loan_in(std::uint64_t facts) { return facts & 0xffff; }
  static Envelope::Part part_in(const shared::Entry& entry) {
    return {entry.words[2].load(std::memory_order_relaxed), entry.words[3].load(std::memory_order_relaxed)};
  }
  static std::uint64_t sequence_in(const shared::Entry& entry) {
    return entry.words[0].load(std::memory_order_relaxed) & (shared::kMaxPosition - 1);
  }
  // Sets all of a new tensor but its storage, and reads each word once. False if the entry has another kind of message,
  // or one that is wrong.
  static bool describe(TensorState& tensor, const shared::Entry& entry, std::uint64_t facts) {
    const std::size_t rank = facts >> 40 & 0xff;
    if (rank > Layout::kInlineRank || (facts & kCheckedBits) != facts_of_rank(rank) ||
        entry.words[Envelope::kOffsetWord].load(std::memory_order_relaxed) != 0) {
      return false;
    }
    tensor.base = facts >> 48;
    tensor.is_view = (facts & kViewBit) != 0;
    return tensor.layout.try_assign(static_cast<DType>(facts >> 32),
                                    std::span(&entry.words[Envelope::kShapeWord], rank));
  }

 private:
  static constexpr std::uint64_t kViewBit = std::uint64_t{Envelope::kView} << 24;
  // The count of words, the other flags and the rank.
  static constexpr std::uint64_t kCheckedBits = 0xff00'ffff'0000 & ~kViewBit;

  static std::uint64_t facts_of_rank(std::uint64_t rank) {
    return (Envelope::kShapeWord << 16 | std::uint64_t{Envelope::kPlain} << 24) +
           rank * (1 << 16 | std::uint64_t{1} << 40);
  }

  const TensorState& tensor_;
  const std::uint64_t sequence_;
};

}  // namespace tensord::detail
