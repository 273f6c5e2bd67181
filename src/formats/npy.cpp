#include "formats/npy.hpp"

#include <algorithm>
#include <array>
#include <charconv>
#include <cstring>
#include <optional>

#include "base/sizes.hpp"

namespace tensord::formats {
namespace {

constexpr std::uint64_t kMaxHeaderBytes = kMiB;
constexpr std::uint64_t kNpyAlignment = 64;

constexpr std::array<Spelling, 14> kNpySpellings{{
    {"b1", DType::bool_},
    {"u1", DType::uint8},
    {"u2", DType::uint16},
    {"u4", DType::uint32},
    {"u8", DType::uint64},
    {"i1", DType::int8},
    {"i2", DType::int16},
    {"i4", DType::int32},
    {"i8", DType::int64},
    {"f2", DType::float16},
    {"f4", DType::float32},
    {"f8", DType::float64},
    {"c8", DType::complex64},
    {"c16", DType::complex128},
}};

struct Description {
  std::optional<std::string_view> descr;
  std::optional<bool> fortran_order;
  std::optional<std::vector<std::int64_t>> shape;
};

// Reads the little of Python's syntax that a header uses.
class DictParser {
 public:
  DictParser(const InputFile& file, std::string_view text) : file_(file), rest_(text) {}

  Description parse() {
    Description found;
    expect("{");
    items_until("}", [&] {
      const std::string_view key = string();
      expect(":");
      if (key == "descr" && !found.descr) {
        found.descr = descr();
      } else if (key == "fortran_order" && !found.fortran_order) {
        found.fortran_order = boolean();
      } else if (key == "shape" && !found.shape) {
        found.shape = shape();
      } else {
        file_.reject("its header has the unknown or repeated key ", quote(key));
      }
    });
    skip_space();
    if (!rest_.empty()) fail_expecting("its end");
    if (!found.descr || !found.fortran_order || !found.shape) {
      file_.reject("its header has no ", !found.descr ? "descr" : !found.shape ? "shape" : "fortran_order");
    }
    return found;
  }

 private:
  void skip_space() { rest_.remove_prefix(std::min(rest_.find_first_not_of(" \t\r\n"), rest_.size())); }

  bool accept(std::string_view token) {
    skip_space();
    if (!rest_.starts_with(token)) return false;
    rest_.remove_prefix(token.size());
    return true;
  }

  void expect(std::string_view token) {
    if (!accept(token)) fail_expecting(quote(token));
  }

  template <class ReadItem>
  void items_until(std::string_view closer, ReadItem read_item) {
    while (!accept(closer)) {
      read_item();
      if (!accept(",")) return expect(closer);
    }
  }

  std::string_view string() {
    accept("u");  // Python 2 marks unicode strings.
    const std::size_t end = rest_.starts_with('\'') || rest_.starts_with('"') ? rest_.find(rest_[0], 1) : rest_.npos;
    if (end == std::string_view::npos) fail_expecting("a string");
    const std::string_view text = rest_.substr(1, end - 1);
    rest_.remove_prefix(end + 1);
    return text;
  }

  std::string_view descr() {
    if (accept("[") || accept("(")) file_.reject("it holds a structured array; save each field as an array of its own");
    return string();
  }

  bool boolean() {
    if (accept("True")) return true;
    if (!accept("False")) fail_expecting("True or False");
    return false;
  }

  std::vector<std::int64_t> shape() {
    std::vector<std::int64_t> extents;
    expect("(");
    items_until(")", [&] {
      const auto [end, error] = std::from_chars(rest_.data(), rest_.data() + rest_.size(), extents.emplace_back());
      if (error == std::errc::result_out_of_range) file_.reject("its shape overflows");
      if (error != std::errc()) fail_expecting("a whole number");
      rest_.remove_prefix(end - rest_.data());
      accept("L");  // Python 2 marks long integers.
    });
    return extents;
  }

  [[noreturn]] void fail_expecting(std::string_view what) const {
    file_.reject("its header is damaged: expected ", what, " at ", quote(rest_.substr(0, 20)));
  }

  const InputFile& file_;
  std::string_view rest_;
};

DType dtype_in(const InputFile& file, std::string_view descr) {
  const std::string_view name = descr.substr(descr.find_first_of("<>|=") == 0 ? 1 : 0);
  const auto* found = std::ranges::find(kNpySpellings, name, &Spelling::name);
  if (found != kNpySpellings.end()) return found->dtype;
  const auto reject = [&](std::string_view what, std::string_view cure) {
    file.reject("it holds ", what, " (dtype ", quote(descr), "); ", cure);
  };
  if (name.starts_with('O')) reject("pickled Python objects", "save an array of numbers instead");
  if (name.find_first_of("SUa") == 0) reject("strings", "save an array of numbers instead");
  if (name.find_first_of("Mm") == 0) reject("datetimes or time spans", "convert them with astype('int64')");
  if (name.starts_with('V')) reject("raw records", "save a dtype that NumPy lacks, such as bfloat16, as .safetensors");
  if (name == "f12" || name == "f16" || name == "c24" || name == "c32") {
    reject("long doubles", "convert them to float64 or complex128");
  }
  file.reject("unknown dtype ", quote(descr));
}

Layout layout_of(DType dtype, const std::vector<std::int64_t>& shape, bool fortran_order) {
  Layout row_major(dtype, shape);
  if (!fortran_order) return row_major;
  const Layout transposed(dtype, std::vector(shape.rbegin(), shape.rend()));
  return {dtype, shape, std::vector(transposed.strides().rbegin(), transposed.strides().rend()), 0};
}

}  // namespace

FileHeader read_npy_header(const InputFile& file) {
  constexpr std::size_t kLengthAt = kNpyMagic.size() + 2;
  file.require_size(kLengthAt, "its version");
  const std::string start = file.read(0, kLengthAt + 4);
  const unsigned version = static_cast<unsigned char>(start[kNpyMagic.size()]);
  if (version < 1 || version > 3) file.reject("it has version ", version, " of the .npy format; known are 1 to 3");
  const std::size_t text_at = kLengthAt + (version == 1 ? 2 : 4);
  file.require_size(text_at, "the length of its header");
  std::uint64_t length = 0;
  std::memcpy(&length, start.data() + kLengthAt, text_at - kLengthAt);
  if (length > kMaxHeaderBytes) {
    file.reject("its header claims ", length, " bytes, above the limit of ", format_bytes(kMaxHeaderBytes));
  }

  FileHeader header{.data_start = text_at + length};
  file.require_size(header.data_start, "its header");
  const std::string text = file.read(text_at, length);
  const Description array = DictParser(file, text).parse();
  const DType dtype = dtype_in(file, *array.descr);
  Layout layout;
  try {
    layout = layout_of(dtype, *array.shape, *array.fortran_order);
  } catch (const Error& error) {
    file.reject(error.what());
  }

  const std::uint64_t end = header.data_start + layout.nbytes();
  const std::string what = cat("its array of ", to_string(dtype), " ", format_dims(layout.shape()));
  file.require_size(end, what);
  if (file.read(end, kNpyMagic.size()) == kNpyMagic) {
    file.reject("it holds several arrays in a row; save each in a file of its own, or all as .safetensors");
  }
  if (file.size() > end) file.reject(file.size() - end, " bytes follow ", what, "; its header or its data is damaged");

  const bool complex = dtype == DType::complex64 || dtype == DType::complex128;
  if (array.descr->starts_with('>')) header.swap_width = layout.item_size() / (complex ? 2 : 1);
  header.tensors.push_back({"", std::move(layout)});
  return header;
}

void write_npy(OutputFile& file, const TensorToSave& tensor) {
  const Layout& layout = tensor.layout;
  const std::string dims = format_dims(layout.shape());
  std::string text = cat("{'descr': '", layout.item_size() == 1 ? "|" : "<",
                         std::ranges::find(kNpySpellings, layout.dtype(), &Spelling::dtype)->name,
                         "', 'fortran_order': False, 'shape': (", dims.substr(1, dims.size() - 2),
                         layout.rank() == 1 ? "," : "", "), }");
  // Version 1.0, whose length of two bytes is enough for any rank.
  const std::string start = cat(kNpyMagic, std::string_view("\1\0", 2));
  const std::size_t text_at = start.size() + sizeof(std::uint16_t);
  const auto length = static_cast<std::uint16_t>(round_up(text_at + text.size() + 1, kNpyAlignment) - text_at);
  text.resize(length, ' ');
  text.back() = '\n';
  file.write(start.data(), start.size());
  file.write(&length, sizeof length);
  file.write(text.data(), text.size());
  file.write_elements(tensor.bytes(), layout);
}

bool npy_can_hold(DType dtype) { return std::ranges::count(kNpySpellings, dtype, &Spelling::dtype) != 0; }

}  // namespace tensord::formats
