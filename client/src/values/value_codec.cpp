#include "values/value_codec.hpp"

#include "base/text.hpp"
#include "session/session.hpp"
#include "tensor/dtype_table.hpp"
#include "wire/limits.hpp"

namespace tensord::detail {
namespace {

[[noreturn]] void fail_damaged(std::string_view why) {
  fail(Code::invalid_argument, "the value's index is damaged (", why, "); put the value again");
}

// Reads an index a tensor at a time.
class IndexReader {
 public:
  explicit IndexReader(std::string_view bytes) {
    if (!wire::decode(bytes, index_)) fail_damaged("it does not parse");
    for (const std::size_t column : {index_.parts.size(), index_.dtypes.size(), index_.ranks.size(),
                                     index_.offsets.size(), index_.flags.size(), index_.bases.size()}) {
      if (column != size()) fail_damaged("its columns differ in length");
    }
    keys_ = index_.keys;
    shapes_ = index_.shapes;
    strides_ = index_.strides;
    images_ = index_.images;
  }

  [[nodiscard]] std::size_t size() const { return index_.key_lengths.size(); }

  // Fills in all of the next tensor but its storage, and returns the number of its part.
  std::uint32_t next(std::string& key, TensorState& tensor) {
    const std::size_t row = row_++;
    const std::span<const char> text = take(keys_, index_.key_lengths[row]);
    key.assign(text.data(), text.size());
    const Dims shape = take(shapes_, index_.ranks[row]);
    const Dims strides = take(strides_, (index_.flags[row] & wire::kStrided) != 0 ? shape.size() : 0);
    tensor.layout.assign(dtype_from_number(index_.dtypes[row]), shape, strides, index_.offsets[row]);
    tensor.base = index_.bases[row];
    tensor.is_view = (index_.flags[row] & wire::kView) != 0;
    if ((index_.flags[row] & wire::kImage) != 0) read_image(tensor);
    return index_.parts[row];
  }

 private:
  template <class T>
  static std::span<const T> take(std::span<const T>& column, std::size_t count) {
    if (count > column.size()) fail_damaged("a column is too short");
    return std::exchange(column, column.subspan(count)).first(count);
  }

  void read_image(TensorState& tensor) {
    const std::span<const std::uint32_t> head = take(images_, 6);
    ImageLayout& image = tensor.image;
    image = {head[3] | std::uint64_t{head[4]} << 32, head[0], head[1], head[2], head[5]};
    if (image.planes > kMaxPlanes) fail_damaged("an image has too many planes");
    for (std::size_t plane = 0; plane < image.planes; ++plane) {
      const std::span<const std::uint32_t> pair = take(images_, 2);
      image.offsets.at(plane) = pair[0];
      image.pitches.at(plane) = pair[1];
    }
    require_image_of(image, tensor.layout);
  }

  wire::Index index_;
  std::span<const char> keys_;
  std::span<const std::int64_t> shapes_;
  std::span<const std::int64_t> strides_;
  std::span<const std::uint32_t> images_;
  std::size_t row_ = 0;
};

void place(TensorState& tensor, std::span<const StorageRef> parts, std::uint32_t part) {
  if (part >= parts.size() || tensor.layout.extent().end > parts[part]->length())
    fail_damaged("a tensor lies outside its buffer");
  tensor.storage = parts[part];
}

Bundle decode_bundle(std::string_view index, std::span<const StorageRef> parts) {
  IndexReader reader(index);
  std::vector<Bundle::Entry> entries(reader.size());
  for (auto& [key, tensor] : entries) {
    TensorState& state = TensorAccess::raw(tensor);
    place(state, parts, reader.next(key, state));
  }
  return TensorAccess::bundle_of_distinct(std::move(entries));
}

// What the index of a single tensor says.
struct Single {
  TensorState tensor;
  std::uint32_t part = 0;
};

Single parse_single(std::string_view index) {
  IndexReader reader(index);
  if (reader.size() != 1) fail_damaged("a single tensor has another count");
  Single single;
  std::string key;
  single.part = reader.next(key, single.tensor);
  return single;
}

// The last single tensor, with no storage, and its index. Tensors of one shape tend to follow each other, and the index
// is a tenth of what a get costs outside the kernel, and a quarter of a put. It owns no heap and is never destroyed, so
// calls from a thread's last destructors can still use it.
class SingleMemo {
 public:
  [[nodiscard]] std::string_view index() const { return {index_.data(), size_}; }
  [[nodiscard]] const Single* single() const {
    return size_ != 0 ? std::launder(reinterpret_cast<const Single*>(single_.data())) : nullptr;
  }
  void keep(std::string_view index, const Single& single) {
    if (index.size() > index_.size() || single.tensor.layout.rank() > Layout::kInlineRank) return;
    size_ = index.copy(index_.data(), index_.size());
    new (single_.data()) Single(single);
  }

 private:
  std::array<char, 64> index_;
  std::size_t size_;
  alignas(Single) std::array<std::byte, sizeof(Single)> single_;
};

Single recall_single(std::string_view index) {
  thread_local SingleMemo memo{};
  if (const Single* last = memo.single(); last != nullptr && index == memo.index()) return *last;
  Single single = parse_single(index);
  memo.keep(index, single);
  return single;
}

Value decode_value(const wire::Content& content, std::span<const StorageRef> parts) {
  const std::string copied = content.index_in_buffer ? text_in(parts.back()) : std::string();
  const std::string_view index = content.index_in_buffer ? copied : content.index;
  if (content.bundle) return decode_bundle(index, parts);

  Single single = recall_single(index);
  place(single.tensor, parts, single.part);
  return make_tensor(std::move(single.tensor));
}

void append_image(std::vector<std::uint32_t>& column, const ImageLayout& image) {
  column.insert(column.end(), {image.fourcc, image.width, image.height, static_cast<std::uint32_t>(image.modifier),
                               static_cast<std::uint32_t>(image.modifier >> 32), image.planes});
  for (std::size_t plane = 0; plane < image.planes; ++plane)
    column.insert(column.end(), {image.offsets.at(plane), image.pitches.at(plane)});
}

}  // namespace

void append_to_index(wire::Index& index, std::string_view key, const TensorState& tensor, std::uint32_t part) {
  const Layout& layout = tensor.layout;
  const bool strided = layout.strides() != Layout(layout.dtype(), layout.shape()).strides();
  index.keys += key;
  index.key_lengths.push_back(key.size());
  index.parts.push_back(part);
  index.dtypes.push_back(static_cast<std::uint32_t>(layout.dtype()));
  index.ranks.push_back(layout.rank());
  index.offsets.push_back(layout.offset());
  index.flags.push_back((strided ? wire::kStrided : 0) | (tensor.is_view ? wire::kView : 0) |
                        (tensor.image ? wire::kImage : 0));
  index.bases.push_back(tensor.base);
  index.shapes.insert(index.shapes.end(), layout.shape().begin(), layout.shape().end());
  if (strided) index.strides.insert(index.strides.end(), layout.strides().begin(), layout.strides().end());
  if (tensor.image) append_image(index.images, tensor.image);
}

std::string index_of_single(const TensorState& tensor) {
  thread_local SingleMemo memo{};
  if (const Single* last = memo.single(); last != nullptr && !tensor.image && last->tensor.layout == tensor.layout &&
                                          last->tensor.base == tensor.base && last->tensor.is_view == tensor.is_view)
    return std::string(memo.index());
  wire::Index index;
  append_to_index(index, {}, tensor, 0);
  std::string encoded = wire::encode(index);
  if (!tensor.image) memo.keep(encoded, {{{}, tensor.layout, tensor.base, tensor.is_view}});
  return encoded;
}

std::optional<Layout> single_layout(std::string_view index) {
  try {
    return parse_single(index).tensor.layout;
  } catch (const Error&) {
    return std::nullopt;
  }
}

void check_meta(const Meta& meta) {
  std::size_t bytes = 0;
  for (const auto& [key, text] : meta) {
    if (!is_utf8(key) || !is_utf8(text)) fail(Code::invalid_argument, "the meta under ", quote(key), " is not UTF-8");
    bytes += key.size() + text.size();
  }
  if (bytes > wire::kMaxMetaBytes) {
    fail(Code::invalid_argument, "meta has at most ", wire::kMaxMetaBytes, " bytes, and this has ", bytes,
         "; put large data in a tensor");
  }
}

std::string text_in(const StorageRef& buffer) {
  std::string text(buffer->length(), '\0');
  read_bytes(buffer, 0, std::as_writable_bytes(std::span(text)));
  return text;
}

Value decode_content(const wire::Content& content, std::span<const StorageRef> parts, std::uint64_t revision,
                     wire::Annotations* annotations) {
  if (parts.empty()) fail_damaged("it has no buffer");
  wire::Annotations decoded;
  if (!content.annotations.empty() && !wire::decode(content.annotations, decoded))
    fail_damaged("its meta does not parse");
  Value value = decode_value(content, parts);
  TensorAccess::annotate(value, std::move(decoded.meta), revision != 0 ? revision : decoded.revision);
  if (annotations != nullptr) *annotations = std::move(decoded);
  return value;
}

std::vector<StorageRef> receive_parts(Session& session, std::span<const wire::Grant> grants, Response& response) {
  std::vector<StorageRef> parts = session.adopt(grants, response);
  for (const StorageRef& part : parts) pool_storage_in(*part).mark_left_process();
  return parts;
}

Value receive_value(Session& session, Response& response, wire::Annotations* annotations) {
  const wire::Found& found = response.as<wire::Found>();
  return decode_content(found.content, receive_parts(session, found.grants, response), found.revision, annotations);
}

}  // namespace tensord::detail
