#include "formats/safetensors.hpp"

#include <algorithm>
#include <array>
#include <cstring>
#include <limits>
#include <numeric>
#include <optional>
#include <unordered_set>

#include "base/sizes.hpp"
#include "formats/json.hpp"
#include "formats/npy.hpp"

namespace tensord::formats {
namespace {

using Kind = JsonValue::Kind;

constexpr std::string_view kMetaKey = "__metadata__";
constexpr std::uint64_t kLengthBytes = 8;
constexpr std::uint64_t kSafetensorsAlignment = 8;

// A name is read as its first dtype here.
constexpr std::array<Spelling, 23> kSafetensorsSpellings{{
    {"BOOL", DType::bool_},
    {"U8", DType::uint8},
    {"U16", DType::uint16},
    {"U32", DType::uint32},
    {"U64", DType::uint64},
    {"I8", DType::int8},
    {"I16", DType::int16},
    {"I32", DType::int32},
    {"I64", DType::int64},
    {"F16", DType::float16},
    {"BF16", DType::bfloat16},
    {"F32", DType::float32},
    {"F64", DType::float64},
    {"C64", DType::complex64},
    {"F8_E4M3", DType::float8_e4m3fn},
    {"F8_E4M3FNUZ", DType::float8_e4m3fnuz},
    {"F8_E5M2", DType::float8_e5m2},
    {"F8_E5M2FNUZ", DType::float8_e5m2fnuz},
    {"F8_E8M0", DType::float8_e8m0fnu},
    {"F6_E2M3", DType::float6_e2m3fn},
    {"F6_E3M2", DType::float6_e3m2fn},
    {"F4", DType::float4_e2m1fn},
    {"F4", DType::float4_e2m1fn_x2},
}};

bool fills_whole_bytes(const Layout& layout) { return layout.elements() * bits_of(layout.dtype()) % 8 == 0; }

std::string describe(const Layout& layout) { return cat(to_string(layout.dtype()), " ", format_dims(layout.shape())); }

// A tensor as the header states it.
struct Entry {
  std::string key;
  std::optional<DType> dtype;
  std::optional<std::vector<std::int64_t>> shape;
  std::vector<std::uint64_t> offsets;
};

class HeaderReader {
 public:
  explicit HeaderReader(const InputFile& file) : file_(file) {}

  FileHeader read() && {
    file_.require_size(kLengthBytes, "the length of its header");
    std::uint64_t length = 0;
    std::memcpy(&length, file_.read(0, kLengthBytes).data(), kLengthBytes);
    if (length > kMaxJsonBytes) {
      file_.reject("its header claims ", length, " bytes, above the limit of 100 MB; it is damaged or not safetensors");
    }
    header_.data_start = kLengthBytes + length;
    file_.require_size(header_.data_start, "its header");
    walk_json(file_, "its header", file_.read(kLengthBytes, length),
              [this](JsonPath path, const JsonValue& value) { visit(path, value); });
    finish_entry();
    order_by_data();
    return std::move(header_);
  }

 private:
  void visit(JsonPath path, const JsonValue& value) {
    if (path.empty()) {
      if (value.kind != Kind::object) file_.reject("its header is not a JSON object");
    } else if (path[0] == kMetaKey) {
      visit_meta(path, value);
    } else if (path.size() == 1) {
      finish_entry();
      entry_ = Entry{path[0]};
      if (value.kind != Kind::object) reject_entry("it needs an object with dtype, shape and data_offsets");
    } else if (path[1] == "dtype") {
      entry_->dtype = dtype_in(value);
    } else if (path[1] == "shape" || path[1] == "data_offsets") {
      visit_list(path, value);
    } else {
      count_other_value();
    }
  }

  void count_other_value() {
    if (++other_values_ <= kMaxOtherValues) return;
    file_.reject("its header has more than ", kMaxOtherValues, " entries of ", kMetaKey,
                 " and unknown fields; save it again with fewer");
  }

  void visit_meta(JsonPath path, const JsonValue& value) {
    if (path.size() == 1) {
      if (value.kind != Kind::object && value.kind != Kind::null) file_.reject("its ", kMetaKey, " is not an object");
      return;
    }
    if (value.kind != Kind::string) file_.reject("the value of ", quote(path[1]), " in ", kMetaKey, " is not a string");
    count_other_value();
    header_.meta.emplace(path[1], value.text);
  }

  void visit_list(JsonPath path, const JsonValue& value) {
    const std::string& field = path[1];
    if (path.size() == 2 && value.kind == Kind::array) {
      if (field == "shape") entry_->shape.emplace();
      return;
    }
    if (path.size() == 2) reject_entry(field, " is not a list");
    const bool digits = value.kind == Kind::number && value.text.find_first_not_of("0123456789") == std::string::npos;
    if (digits || value.count > std::numeric_limits<std::int64_t>::max()) {
      reject_entry(field, " overflows with ", quote(digits ? value.text : cat(value.count)));
    }
    if (value.kind != Kind::count) {
      reject_entry(field, " must hold whole numbers from 0 up", value.text.empty() ? "" : ", not " + quote(value.text));
    }
    if (field == "shape") {
      if (entry_->shape->size() == kMaxRank) reject_entry("shape has more than ", kMaxRank, " dimensions");
      entry_->shape->push_back(static_cast<std::int64_t>(value.count));
    } else {
      if (entry_->offsets.size() == 2) reject_entry("data_offsets has more than a start and an end");
      entry_->offsets.push_back(value.count);
    }
  }

  [[nodiscard]] DType dtype_in(const JsonValue& value) const {
    if (value.kind != Kind::string) reject_entry("dtype is not a string");
    const auto* found = std::ranges::find(kSafetensorsSpellings, value.text, &Spelling::name);
    if (found != kSafetensorsSpellings.end()) return found->dtype;
    std::string known;
    for (const Spelling& spelling : kSafetensorsSpellings) {
      if (spelling.dtype != DType::float4_e2m1fn_x2) known += cat(known.empty() ? "" : ", ", spelling.name);
    }
    reject_entry("unknown dtype ", quote(value.text), "; known are ", known);
  }

  void finish_entry() {
    if (!entry_) return;
    if (!entry_->dtype) reject_entry("it has no dtype");
    if (!entry_->shape) reject_entry("it has no shape");
    if (entry_->offsets.size() != 2) reject_entry("it needs data_offsets with a start and an end");
    Layout layout;
    try {
      layout = Layout(*entry_->dtype, *entry_->shape);
    } catch (const Error& error) {
      reject_entry(error.what());
    }
    if (!fills_whole_bytes(layout)) reject_entry(describe(layout), " does not fill whole bytes");
    const ByteRange range{entry_->offsets[0], entry_->offsets[1]};
    if (range.end < range.begin || range.size() != layout.nbytes()) {
      reject_entry("data_offsets [", range.begin, ", ", range.end, "] disagree with its shape: ", describe(layout),
                   " takes ", layout.nbytes(), " bytes");
    }
    ranges_.push_back(range);
    listed_.push_back({std::move(entry_->key), std::move(layout)});
    entry_.reset();
  }

  void order_by_data() {
    std::vector<std::size_t> order(listed_.size());
    std::iota(order.begin(), order.end(), 0);
    std::ranges::sort(order, {}, [this](std::size_t at) { return std::tuple(ranges_[at].begin, ranges_[at].end, at); });

    std::uint64_t end = 0;
    std::string_view previous;
    std::string hole;
    for (const std::size_t at : order) {
      // A tensor without data can lie anywhere.
      if (ranges_[at].empty()) continue;
      const std::string& key = listed_[at].key;
      if (ranges_[at].begin < end)
        file_.reject("the data of tensors ", quote(previous), " and ", quote(key), " overlap");
      if (ranges_[at].begin > end && hole.empty()) hole = cat(ranges_[at].begin - end, " bytes before ", quote(key));
      end = ranges_[at].end;
      previous = key;
    }
    if (end != 0) file_.require_size(header_.data_start + end, cat("tensor ", quote(previous)));
    if (const std::uint64_t extra = file_.size() - header_.data_start - end; extra != 0 && hole.empty()) {
      hole = cat("last ", extra, " bytes");
    }
    if (!hole.empty()) file_.reject("the ", hole, " belong to no tensor; it is damaged, so download or copy it again");

    header_.tensors.reserve(order.size());
    for (const std::size_t at : order) header_.tensors.push_back(std::move(listed_[at]));
  }

  template <class... Parts>
  [[noreturn]] void reject_entry(const Parts&... cause) const {
    file_.reject("tensor ", quote(entry_->key), ": ", cause...);
  }

  const InputFile& file_;
  FileHeader header_;
  std::optional<Entry> entry_;
  std::vector<StoredTensor> listed_;
  std::vector<ByteRange> ranges_;
  std::size_t other_values_ = 0;
};

// The largest power of two that divides `bytes`, up to kSafetensorsAlignment.
std::uint64_t alignment_of(std::uint64_t bytes) { return std::gcd(bytes, kSafetensorsAlignment); }

// The format allows no padding. If the given order would misalign a tensor, those of odd sizes move to the end.
std::vector<const TensorToSave*> in_aligned_order(std::span<const TensorToSave> tensors) {
  std::vector<const TensorToSave*> order;
  std::uint64_t offset = 0;
  bool aligned = true;
  for (const TensorToSave& tensor : tensors) {
    order.push_back(&tensor);
    if (!tensor.layout.packed() && offset % alignment_of(tensor.layout.item_size()) != 0) aligned = false;
    offset += tensor.layout.nbytes();
  }
  if (!aligned) {
    std::ranges::sort(order, {}, [](const TensorToSave* tensor) {
      return std::pair(kSafetensorsAlignment - alignment_of(tensor->layout.nbytes()), tensor);
    });
  }
  return order;
}

std::string entry_json(const OutputFile& file, const TensorToSave& tensor, std::uint64_t offset) {
  const Layout& layout = tensor.layout;
  const auto* spelling = std::ranges::find(kSafetensorsSpellings, layout.dtype(), &Spelling::dtype);
  if (spelling == kSafetensorsSpellings.end()) {
    file.reject("tensor ", quote(tensor.key), " is ", to_string(layout.dtype()), ", which safetensors cannot hold; ",
                npy_can_hold(layout.dtype()) ? "save it alone as .npy" : "convert it to another dtype");
  }
  if (!fills_whole_bytes(layout)) {
    file.reject("tensor ", quote(tensor.key), ": ", describe(layout),
                " does not fill whole bytes, as safetensors needs");
  }
  std::vector<std::int64_t> shape = layout.shape().to_vector();
  if (layout.dtype() == DType::float4_e2m1fn_x2) {
    // The format counts single 4-bit floats.
    if (shape.empty()) shape.push_back(1);
    shape.back() *= 2;
  }
  std::string dims = format_dims(shape);
  std::erase(dims, ' ');
  return cat(R"({"dtype":")", spelling->name, R"(","shape":)", dims, R"(,"data_offsets":[)", offset, ",",
             offset + layout.nbytes(), "]}");
}

void add_member(const OutputFile& file, std::string& members, std::string_view key, std::string_view json) {
  if (!is_utf8(key)) file.reject("the key ", quote(key), " is not UTF-8");
  members += cat(members.empty() ? "" : ",", json_string(key), ":", json);
}

std::string meta_json(const OutputFile& file, const std::map<std::string, std::string>& meta) {
  if (meta.size() > kMaxOtherValues) file.reject("its meta has more than ", kMaxOtherValues, " entries");
  std::string members;
  for (const auto& [key, value] : meta) {
    if (!is_utf8(value)) file.reject("the value of ", quote(key), " in its meta is not UTF-8");
    add_member(file, members, key, json_string(value));
  }
  return cat("{", members, "}");
}

}  // namespace

FileHeader read_safetensors_header(const InputFile& file) { return HeaderReader(file).read(); }

void write_safetensors(OutputFile& file, std::span<const TensorToSave> tensors,
                       const std::map<std::string, std::string>& meta) {
  const std::vector<const TensorToSave*> order = in_aligned_order(tensors);
  std::string members;
  if (!meta.empty()) add_member(file, members, kMetaKey, meta_json(file, meta));
  std::unordered_set<std::string_view> keys;
  std::uint64_t offset = 0;
  for (const TensorToSave* tensor : order) {
    if (tensor->key == kMetaKey) file.reject("safetensors reserves the key ", kMetaKey, "; give that tensor another");
    if (!keys.insert(tensor->key).second) file.reject("two tensors have the key ", quote(tensor->key));
    add_member(file, members, tensor->key, entry_json(file, *tensor, offset));
    offset += tensor->layout.nbytes();
  }

  std::string header = cat("{", members, "}");
  const std::uint64_t length = round_up(header.size(), kSafetensorsAlignment);
  if (length > kMaxJsonBytes) file.reject("its header would take ", length, " bytes, above the limit of 100 MB");
  header.resize(length, ' ');
  file.write(&length, kLengthBytes);
  file.write(header.data(), header.size());
  for (const TensorToSave* tensor : order) file.write_elements(tensor->bytes(), tensor->layout);
}

bool safetensors_can_hold(DType dtype) {
  return std::ranges::count(kSafetensorsSpellings, dtype, &Spelling::dtype) != 0;
}

}  // namespace tensord::formats
