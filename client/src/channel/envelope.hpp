#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <span>

#include "shared/link.hpp"
#include "tensors/tensor_access.hpp"
#include "wire/messages.hpp"

// A message as it lies in a link's ring. This header specifies its words, for version 1 of the protocol.
//
//   0  the sender's count of earlier messages; in a reply, the request's. Its top 9 bits are 0, except in a link with
//      `streams`. There a request has its slot in 8 of them, and in the highest whether it wants its answer in parts.
//      A reply has its kind there.
//   1  from the low bits up: the loan (16 bits), how many words are used (8), flags (8), and then
//      - for one plain tensor, its dtype (8), rank (8) and base (16)
//      - otherwise the number of parts (8)
//   2  and on: each part's buffer id and length. A plain tensor has one part.
//
// A plain tensor then has its offset, its shape and, with kStrided, its strides, so that up to two dimensions fit into
// the first cache line; with kImage, the 7 words of an ImageLayout follow. Any other value then has a word with the
// sizes of its encoded Index (low half) and Annotations, and then their bytes; with kSpilled the bytes are the whole of
// the last part instead. A reply without a value may have a text: a word with its size, and then its bytes.
namespace tensord::detail {

class PoolStorage;

// Cheaper than making the layout that it would have without them. A packed dtype has no strides.
inline bool has_own_strides(const Layout& layout) {
  const Dims shape = layout.shape();
  const Dims strides = layout.strides();
  std::int64_t expected = layout.item_size();
  for (std::size_t axis = strides.size(); axis-- > 0; expected *= std::max<std::int64_t>(shape[axis], 1)) {
    if (strides[axis] != expected) return true;
  }
  return false;
}

class Envelope {
 public:
  enum Flag : std::uint8_t {
    kRequest = 1,
    kDeclined = 2,  // A last reply with no loan and no value. If it is `whole`, the request has gone unanswered.
    kPlain = 4,
    kStrided = 8,  // With kPlain.
    kView = 16,    // With kPlain.
    kImage = 32,   // With kPlain.
    kBundle = 8,
    kIndexInBuffer = 16,  // As in wire::Content.
    kSpilled = 32,
    kIndirect = 64,  // The value has too many parts for a loan. See IndirectBundle.
  };

  enum class Reply : std::uint8_t {
    whole = 0,    // The last reply, and the only one unless parts have come.
    part = 1,     // More will follow.
    end = 2,      // No more will.
    failure = 3,  // The receiver's reason is the text, or else the value's bytes.
  };
  static constexpr std::size_t kOffsetWord = 4;
  static constexpr std::size_t kShapeWord = 5;
  static constexpr std::size_t kMostText = 8 * (shared::kMessageWords - 3);

  struct Part {
    std::uint64_t buffer = 0;
    std::uint64_t length = 0;
  };

  // Writing one. Each of these starts anew.
  static bool is_plain(const TensorState& tensor);
  void pack_plain(const TensorState& tensor);
  static bool fits(const wire::Content& content, std::size_t parts);
  // `flags` may have kSpilled or kIndirect.
  void pack(const wire::Content& content, std::span<const StorageRef> parts, std::uint8_t flags);
  void pack_without_value(std::string_view text);
  void copy(const Envelope& other) { std::copy_n(other.words_.begin(), other.used(), words_.begin()); }

  void address(std::uint64_t sequence, bool request) {
    words_[0] = sequence;
    if (request) words_[1] |= std::uint64_t{kRequest} << 24;
  }

  void address_reply(std::uint64_t sequence, Reply kind) {
    words_[0] = sequence | static_cast<std::uint64_t>(kind) << kTagBit;
  }
  // A request's differs from link to link.
  static std::uint64_t tag_of_request(std::uint8_t slot, bool wants_parts) {
    return (slot | (wants_parts ? 256ULL : 0ULL)) << kTagBit;
  }

  void write_to(shared::Entry& entry, std::uint32_t loan, std::uint64_t tag) const {
    entry.words[0].store(words_[0] | tag, std::memory_order_relaxed);
    entry.words[1].store(words_[1] | loan, std::memory_order_relaxed);
    for (std::size_t word = 2; word < used(); ++word) entry.words[word].store(words_[word], std::memory_order_relaxed);
  }

  // Reading one. Nothing below may be called unless it is well_formed().
  void read_from(const shared::Entry& entry) {
    words_[0] = entry.words[0].load(std::memory_order_relaxed);
    words_[1] = entry.words[1].load(std::memory_order_relaxed);
    for (std::size_t word = 2; word < used() && word < words_.size(); ++word) {
      words_[word] = entry.words[word].load(std::memory_order_relaxed);
    }
  }
  [[nodiscard]] bool well_formed() const;

  [[nodiscard]] std::uint64_t sequence() const { return words_[0] & ((std::uint64_t{1} << kTagBit) - 1); }
  [[nodiscard]] std::uint8_t slot() const { return static_cast<std::uint8_t>(words_[0] >> kTagBit); }
  [[nodiscard]] bool wants_parts() const { return words_[0] >> 63 != 0; }
  [[nodiscard]] Reply reply() const { return static_cast<Reply>(slot() & 3); }
  [[nodiscard]] bool has_loan() const { return !has(kDeclined); }
  [[nodiscard]] std::string_view text() const;
  [[nodiscard]] std::uint32_t loan() const { return words_[1] & 0xffff; }
  [[nodiscard]] bool plain() const { return has(kPlain); }
  [[nodiscard]] bool has(Flag flag) const { return (field(24) & flag) != 0; }
  [[nodiscard]] std::size_t parts() const { return has(kDeclined) ? 0 : plain() ? 1 : field(32); }
  [[nodiscard]] Part part(std::size_t index) const { return {words_[2 + 2 * index], words_[3 + 2 * index]}; }

  // Both throw `invalid_argument` unless what is described lies inside its buffers.
  void unpack_plain(TensorState& tensor) const;  // Its storage is set already.
  [[gnu::noinline]] [[nodiscard]] Value unpack(std::span<const StorageRef> storages) const;

 private:
  static constexpr unsigned kTagBit = 55;
  static_assert(std::uint64_t{1} << kTagBit == shared::kMaxPosition);

  static std::uint64_t head(std::size_t words, std::uint8_t flags) { return words << 16 | std::uint64_t{flags} << 24; }
  [[nodiscard]] std::uint8_t field(unsigned bit) const { return static_cast<std::uint8_t>(words_[1] >> bit); }
  [[nodiscard]] std::size_t used() const { return field(16); }

  std::array<std::uint64_t, shared::kMessageWords> words_;
};

}  // namespace tensord::detail
