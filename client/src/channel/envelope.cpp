#include "channel/envelope.hpp"

#include <algorithm>
#include <cstring>

#include "base/fail.hpp"
#include "buffers/pool_storage.hpp"
#include "tensor/dtype_table.hpp"
#include "values/value_codec.hpp"

namespace tensord::detail {
namespace {

constexpr std::size_t kImageWords = 7;
static_assert(sizeof(ImageLayout) == 8 * kImageWords);

std::size_t sizes_word(std::size_t parts) { return 2 + 2 * parts; }
std::size_t words_for(std::uint64_t bytes) { return (bytes + 7) / 8; }

}  // namespace

bool Envelope::is_plain(const TensorState& tensor) {
  return tensor.layout.rank() <= Layout::kInlineRank && tensor.base <= UINT16_MAX;
}

void Envelope::pack_plain(const TensorState& tensor) {
  const Layout& layout = tensor.layout;
  const bool strided = has_own_strides(layout);
  words_[2] = pool_storage_in(*tensor.storage).buffer();
  words_[3] = tensor.storage->length();
  words_[kOffsetWord] = layout.offset();
  std::size_t word = kShapeWord;
  for (const std::int64_t extent : layout.shape()) words_[word++] = extent;
  if (strided) {
    for (const std::int64_t stride : layout.strides()) words_[word++] = stride;
  }
  if (tensor.image) {
    std::memcpy(&words_[word], &tensor.image, sizeof tensor.image);
    word += kImageWords;
  }
  words_[1] =
      head(word, kPlain | (strided ? kStrided : 0) | (tensor.is_view ? kView : 0) | (tensor.image ? kImage : 0)) |
      static_cast<std::uint64_t>(layout.dtype()) << 32 | layout.rank() << 40 | std::uint64_t{tensor.base} << 48;
}

bool Envelope::fits(const wire::Content& content, std::size_t parts) {
  return sizes_word(parts) + 1 + words_for(content.index.size() + content.annotations.size()) <= shared::kMessageWords;
}

void Envelope::pack(const wire::Content& content, std::span<const StorageRef> parts, std::uint8_t flags) {
  std::size_t word = 2;
  for (const StorageRef& part : parts) {
    words_[word++] = pool_storage_in(*part).buffer();
    words_[word++] = part->length();
  }
  words_[word++] = content.index.size() | content.annotations.size() << 32;
  if ((flags & kSpilled) == 0) {
    const std::size_t words = words_for(content.index.size() + content.annotations.size());
    std::fill_n(words_.data() + word, words, 0);
    char* text = reinterpret_cast<char*>(words_.data() + word);
    text += content.index.copy(text, content.index.size());
    content.annotations.copy(text, content.annotations.size());
    word += words;
  }
  words_[1] = head(word, flags | (content.bundle ? kBundle : 0) | (content.index_in_buffer ? kIndexInBuffer : 0)) |
              parts.size() << 32;
}

void Envelope::pack_without_value(std::string_view text) {
  assert(text.size() <= kMostText);
  const std::size_t words = words_for(text.size());
  words_[1] = head(text.empty() ? 2 : 3 + words, kDeclined);
  words_[2] = text.size();
  std::fill_n(words_.data() + 3, words, 0);
  text.copy(reinterpret_cast<char*>(words_.data() + 3), text.size());
}

std::string_view Envelope::text() const {
  if (used() <= 3) return {};
  return {reinterpret_cast<const char*>(words_.data() + 3), std::min<std::size_t>(words_[2], 8 * (used() - 3))};
}

bool Envelope::well_formed() const {
  if (used() > words_.size()) return false;
  if (has(kDeclined)) return true;
  if (plain()) return used() == kShapeWord + field(40) * (has(kStrided) ? 2U : 1U) + (has(kImage) ? kImageWords : 0);
  return parts() > (has(kSpilled) ? 1 : 0) && parts() <= shared::kMaxLoanParts && used() > sizes_word(parts());
}

void Envelope::unpack_plain(TensorState& tensor) const {
  const std::size_t rank = field(40);
  const auto* dims = reinterpret_cast<const std::int64_t*>(words_.data() + kShapeWord);
  const DType dtype = dtype_from_number(field(32));
  if (has(kStrided) || words_[kOffsetWord] != 0) {
    tensor.layout.assign(dtype, {dims, rank}, {dims + rank, has(kStrided) ? rank : 0}, words_[kOffsetWord]);
    tensor.layout.require_within(tensor.storage->length());
  } else {
    tensor.layout.assign(dtype, {dims, rank});
    if (tensor.layout.nbytes() > tensor.storage->length()) tensor.layout.require_within(tensor.storage->length());
  }
  tensor.base = words_[1] >> 48;
  tensor.is_view = has(kView);
  if (!has(kImage)) return;
  std::memcpy(static_cast<void*>(&tensor.image), &words_[used() - kImageWords], sizeof tensor.image);
  require_image_of(tensor.image, tensor.layout);
}

Value Envelope::unpack(std::span<const StorageRef> storages) const {
  const std::size_t word = sizes_word(storages.size());
  std::string_view text(reinterpret_cast<const char*>(words_.data() + word + 1), 8 * (used() - word - 1));
  std::string spilled;
  if (has(kSpilled)) {
    text = spilled = text_in(storages.back());
    storages = storages.first(storages.size() - 1);
  }
  const std::size_t index_bytes = words_[word] & UINT32_MAX;
  const std::size_t annotation_bytes = words_[word] >> 32;
  if (index_bytes + annotation_bytes > text.size()) fail(Code::invalid_argument, "its description is cut short");
  return decode_content({.bundle = has(kBundle),
                         .index = std::string(text.substr(0, index_bytes)),
                         .index_in_buffer = has(kIndexInBuffer),
                         .annotations = std::string(text.substr(index_bytes, annotation_bytes))},
                        storages);
}

}  // namespace tensord::detail
